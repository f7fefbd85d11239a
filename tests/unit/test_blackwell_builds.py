"""Real builds for sm_100a: the instructions in them, and what their host code hands to CUDA."""

import struct

import pytest
from blackwell import EVERY_NODE, NVFP4_SUMS
from fgc.backends.evt import build
from fgc.compiler import compile, parse
from fgc.compiler.driver.lowering import lower
from fgc.dialects.reference.matmul import blocked_offsets
from mock_cuda import empty
from mock_cuda.runtime import Map, Runtime

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")


def built(text, folder, monkeypatch, **pins):
    """The program's PTX, and its host code on the mock runtime. A build is slow, so each has one test."""
    try:
        build.fingerprint()
    except RuntimeError as missing:
        pytest.skip(str(missing))
    monkeypatch.setenv("FGC_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"--keep --keep-dir {folder}")
    objects, really = [], build.build_object
    monkeypatch.setattr(build, "build_object", lambda *args: objects.append(really(*args)) or objects[0])
    options = {"backend": "evt", "arch": "sm_100a", "schedule": pins}
    plan = lower(parse(text), **options).plan
    assert compile(text, **options).launches == len(plan.launches)
    return (folder / "kernels.ptx").read_text(), Runtime(plan, objects[0], folder)


def dense_arguments(b, m, n, k):
    return [
        empty((b, m, k), "bfloat16"),
        empty((k, n), "bfloat16"),
        empty((m, n + 8), "bfloat16")[:, :n],
        empty((n,), "bfloat16"),
        empty((b, m, 1), "float32"),
        0.375,
        empty((m,), "int64"),
        empty((7, n), "float16"),
    ]


def test_a_dense_product(tmp_path, monkeypatch):
    ptx, runtime = built(EVERY_NODE, tmp_path, monkeypatch, tile_m=128, tile_n=256, cluster_m=2, cluster_n=1)
    assert "tcgen05.mma.cta_group::2.kind::f16" in ptx and "clusterlaunchcontrol.try_cancel" in ptx

    x, w, r, b, c, *_ = args = dense_arguments(3, 300, 784, 72)
    (y, q), started = runtime.call(*args, stream=5)
    assert set(started.maps) == {
        Map(x.address, (72, 300, 3), (144, 300 * 144)),
        Map(w.address, (784, 72, 3), (1568, 0)),
        Map(r.address, (784, 300, 3), (1584, 0)),
        Map(y.address, (784, 300, 3), (1568, 300 * 1568)),
        Map(q.address, (784, 300, 3), (784, 300 * 784)),
    }
    assert (started.cluster, started.threads, started.stream) == ((2, 1, 1), 256, 5)
    assert started.grid == (2 * 3, 4, 3)  # pairs of blocks for 128 rows, 256 columns, and the batches
    for word in (b.address, c.address, *struct.unpack("I", struct.pack("f", 0.375))):
        assert struct.pack("Q", word) in started.parameter

    # Only the operands span under 128 KiB.
    assert started.bit_85() == {x.address: 0, w.address: 0, r.address: 1, y.address: 1, q.address: 1}

    # Sizes that CUTLASS itself would refuse go through padded copies.
    _, started = runtime.call(*dense_arguments(1, 1, 77, 45))
    assert {each.shape for each in started.maps} == {(45, 1, 1), (77, 45, 1), (77, 1, 1)}

    _, started = runtime.call(*dense_arguments(2, 8, 16, 0))
    assert [(each.address, each.shape) for each in started.maps[-2:]] == [
        (runtime.symbol, (2, 1, 1)),
        (runtime.symbol, (1, 2, 1)),
    ]
    with pytest.raises(RuntimeError, match="at most 65535 batches"):
        runtime.call(*dense_arguments(65536, 1, 16, 8))


def test_a_block_scaled_product(tmp_path, monkeypatch):
    ptx, runtime = built(NVFP4_SUMS, tmp_path, monkeypatch)
    assert "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale" in ptx and "tcgen05.cp" in ptx

    def arguments(b, m, n, k):
        scales_a, scales_b = (512 * -(-rows // 128) * -(-k // 64) for rows in (m, n))
        window = empty((b, scales_a + 32), "float8_e4m3fn")[:, :scales_a]
        return (
            empty((b, m, k // 2), "uint8"),
            empty((n, k // 2), "uint8"),
            window,
            empty((scales_b,), window.dtype.name),
        )

    x, w, sx, sw = args = arguments(2, 300, 136, 160)
    _, started = runtime.call(*args)
    maps = {each.address: each for each in started.maps}
    assert maps[x.address] == Map(x.address, (160, 300, 2), (80, 300 * 80))
    assert maps[w.address] == Map(w.address, (160, 136, 2), (80, 0))
    for scales, rows, batch_stride in ((sx, 300, sx.strides[0]), (sw, 136, 0)):
        # A map's elements are two scales each, and its first dimension is a tile of 128 by 4.
        corners, (_, shape, strides) = blocked_offsets(rows, 10)[::128, ::4], maps[scales.address]
        assert (shape[0], shape[3], strides[2]) == (256, 2, batch_stride)
        tiles = set(zip(shape[1:3], strides[:2], strict=True))
        assert tiles == {(corners.shape[0], corners[1, 0]), (corners.shape[1], corners[0, 1])}
    assert {started.bit_85()[each.address] for each in args} == {0}
    assert (sorted(started.grid), started.cluster) == ([2, 2, 2], (2, 1, 1))

    _, started = runtime.call(*arguments(1, 8, 16, 0))
    assert {each.address for each in started.maps[-4:]} == {runtime.symbol}

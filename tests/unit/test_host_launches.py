"""What reaches the driver: tensor maps, copies, workspace, grids and contexts."""

import dataclasses
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fgc.backends.plan import Padding, Piece, View
from fgc.dialects.core.dims import Dim
from fgc.runtime import Kernel, SlowPathWarning
from mock_cuda import (
    ONE,
    ZERO,
    K,
    M,
    N,
    counting,
    driver,
    empty,
    framework,
    gemm,
    launch,
    library,
    matrix_view,
    operands,
    plan,
    tensor,
)
from test_c_api import driver_has

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")


def run(planned, *args, **options):
    driver().take()
    framework.workspaces.clear()
    result = Kernel([library(planned)])(*args, **options)
    return result, driver().take()


def names(launches):
    return [each.name.decode() for each in launches]


def test_aligned_operands_take_one_launch_and_no_workspace():
    x, w, r = operands(300, 136, 72)
    y, (only,) = run(gemm(), x, w, r, stream=5)
    assert (only.grid, only.block, only.shared, only.cluster) == (8, 384, 200_000, 2)
    assert (only.stream, only.pdl, only.context) == (5, 1, 100)
    first = only.map(0)
    assert (first.address, first.shape, first.strides) == (x.address, (72, 300), (144,))
    assert (first.type, first.swizzle, first.box) == (1, 3, (64, 16))
    assert only.map(3).address == y.address
    assert only.words[64:67] == [300, 136, 72]
    assert not framework.workspaces


def test_the_grid_is_at_most_what_the_device_holds():
    assert run(gemm(), *operands(4096, 2048, 8))[1][0].grid == 128
    buffers = [tensor("x", "argument", "f16", M, N), tensor("y", "result", "f16", M)]
    spread = plan(buffers, launch(threads=1024, work=M, spread=N))
    assert [run(spread, empty(shape))[1][0].grid for shape in [(3, 0), (3, 5), (100, 100)]] == [3, 15, 264]


@pytest.mark.parametrize(
    "layout",
    [
        lambda: counting((300, 96))[8:264, 16:80],
        lambda: np.broadcast_to(counting((1, 64)), (256, 64), subok=True),
        lambda: counting((512, 64))[::2],
    ],
)
def test_views_that_tma_takes_in_place(layout):
    _, w, r = operands()
    x = layout()
    _, (only,) = run(gemm(), x, w, r)
    assert only.map(0).address == x.address
    assert np.array_equal(only.map(0).array("float16"), x)


def test_an_optional_view_is_mapped_in_words_or_not_at_all():
    buffers = [tensor("x", "argument", "f16", M, K), tensor("y", "result", "f16", M)]
    view = dataclasses.replace(matrix_view(0, M, K, optional=True), swizzle=16)
    planned = plan(buffers, launch(views=(view,)))
    _, (only,) = run(planned, x := counting((9, 72))[:, :64])
    assert (only.map(0).address, only.map(0).shape, only.map(0).strides) == (x.address, (32, 9), (144,))
    for x in (
        counting((9, 72))[:, :60],
        counting((9, 68))[:, :64],
        counting((9, 128))[:, ::2],
        empty((9, 0)),
    ):
        _, (only,) = run(planned, x)
        assert not any(only.words[:16]) and not framework.workspaces


def test_strides_of_single_rows_are_ignored():
    _, w, r = operands(1, 128, 64)
    assert names(run(gemm(), counting((1, 67))[:, :64], w, r)[1]) == ["general0"]


AWKWARD = {
    "off by one": lambda: counting((256, 72))[:, 1:65],
    "odd rows": lambda: counting((256, 67))[:, :64],
    "rows of 8 bytes more": lambda: counting((256, 68))[:, :64],
    "every other column": lambda: counting((256, 128))[:, ::2],
    "reversed rows": lambda: counting((256, 64))[::-1],
    "reversed columns": lambda: counting((256, 64))[:, ::-1],
    "transposed": lambda: counting((64, 256)).T,
    "one column repeated": lambda: np.broadcast_to(counting((256, 1)), (256, 64), subok=True),
    "one odd row repeated": lambda: np.broadcast_to(counting((1, 65))[:, 1:], (256, 64), subok=True),
}


@pytest.mark.parametrize("layout", AWKWARD)
def test_other_inputs_are_copied_first(layout):
    _, w, r = operands()
    x = AWKWARD[layout]()
    _, launches = run(gemm(), x, w, r)
    assert names(launches) == ["copy", "general0"]
    assert (launches[0].block, launches[0].pdl) == (256, 1)
    (workspace,) = framework.workspaces
    temporary = launches[1].map(0).array("float16")
    assert np.array_equal(temporary, x)
    assert np.lib.array_utils.byte_bounds(temporary)[1] <= workspace.address + workspace.size


def test_copies_use_the_widest_element():
    _, w, r = operands()
    widths = [
        run(gemm(), AWKWARD[name](), w, r)[1][0].words[2] for name in ("odd rows", "rows of 8 bytes more")
    ]
    assert widths == [2, 8]


@pytest.mark.parametrize("columns", [slice(1, 129), slice(0, 125), slice(0, 256, 2)])
def test_other_outputs_are_copied_last_and_stay_inside(columns):
    whole = empty((256, 256))
    whole[...] = 0
    out = whole[:, columns]
    x, w, _ = operands(n=out.shape[1])
    _, launches = run(gemm(), x, w, counting((256, 128))[:, : out.shape[1]], out=out)
    assert names(launches) == ["general0", "copy"]
    assert np.isnan(out).all()  # fresh workspace is all ones
    assert np.isnan(whole).sum() == out.size


def test_a_slow_path_warns_once_for_each_tensor():
    kernel = Kernel([library(gemm())])
    x, w, r = operands()
    odd = AWKWARD["odd rows"]()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for arguments in [(x, w, r), (odd, w, r), (odd, w, r), (odd, odd[:128], r), (x, odd[:128], r)]:
            kernel(*arguments)
    assert [str(each.message).split(" is copied")[0] for each in seen] == [
        "@f: argument 0 (%x)",
        "@f: argument 1 (%w)",
    ]
    assert {(each.category, each.filename) for each in seen} == {(SlowPathWarning, __file__)}


def test_pieces_collapse_or_are_gathered():
    """The view is the second half of the columns of [B, S, 2 N], with B and S as one dimension."""
    b, s = Dim.of("B"), Dim.of("S")
    dims = ((Piece(2, ONE, N),), (Piece(0, ONE, b), Piece(1, ONE, s)), ())
    view = View(0, (ZERO, ZERO, N), dims, (8, 8, 1), 16, tf32=True, row_step=2)
    buffers = [tensor("x", "argument", "f32", b, s, 2 * N), tensor("y", "result", "f32", N)]
    planned = plan(buffers, launch(views=(view,)))
    whole = counting((3, 6, 16), "float32")
    for x, expected in [(whole, ["kernel"]), (whole[:, :5], ["copy", "kernel"])]:
        _, launches = run(planned, x)
        assert names(launches) == expected
        assert (launches[-1].map(0).type, launches[-1].map(0).swizzle) == (11, 0)
        assert launches[-1].map(0).box == (8, 4, 1)
        assert np.array_equal(launches[-1].map(0).array("float32")[0], x[..., 8:].reshape(-1, 8))


def test_a_copy_of_more_dimensions_than_the_kernel_takes():
    rank, two = 13, Dim.of(2)
    pieces = tuple(Piece(axis, ONE, two) for axis in range(rank))
    view = View(0, (ZERO,) * rank, (pieces,), (8,), 16)
    buffers = [tensor("x", "argument", "f16", *[2] * rank), tensor("y", "result", "f16")]
    x = counting((2,) * rank).T
    _, launches = run(plan(buffers, launch(views=(view,))), x)
    assert names(launches) == ["copy", "copy", "kernel"]
    assert np.array_equal(launches[-1].map(0).array("float16"), x.ravel())


def test_empty_sizes():
    y, launches = run(gemm(), *operands(0))
    assert (y.shape, launches, framework.workspaces) == ((0, 128), [], [])
    _, (only,) = run(gemm(), *operands(k=0))
    assert (only.map(0).address, only.map(0).shape) == (framework.workspaces[0].address, (1, 1))


def test_workspace_buffers_and_derived_sizes():
    tiles = Dim.of("TILES")
    buffers = [
        tensor("x", "argument", "f16", M, N),
        tensor("y", "result", "f32", M),
        tensor("partials", "workspace", "f32", M, tiles),
        tensor("more", "workspace", "f16", M, K),
    ]
    first = launch("first", sizes=("TILES",), buffers=(2, 3))
    second = launch("second", views=(matrix_view(3, M, K),))
    derived = (("TILES", N.ceildiv(128)), ("K", 8 * tiles))
    _, launches = run(plan(buffers, first, second, derived=derived), empty((10, 300)))
    (workspace,) = framework.workspaces
    assert workspace.size == 256 + 512
    assert launches[0].words[:7] == [3, workspace.address, 3, 1, workspace.address + 256, 24, 1]
    assert launches[1].map(0).address == workspace.address + 256


def test_padding_is_zeroed_only_when_some_is_left():
    buffers = [tensor("x", "argument", "f16", M), tensor("y", "result", "ui8", 128 * M.ceildiv(128))]
    padded = plan(buffers, launch(), paddings=(Padding(1, M),))
    assert names(run(padded, empty((128,)))[1]) == ["kernel"]
    whole = empty((256,), "uint8")
    _, launches = run(padded, empty((100,)), out=whole[::2])
    assert names(launches) == ["copy", "kernel"]
    assert (set(whole[::2]), set(whole[1::2])) == ({0}, {255})


@pytest.mark.parametrize(("rows", "cleared"), [(512, True), (513, False)])
def test_blackwell_s_maps_of_small_tensors_have_bit_85_clear(rows, cleared):
    """The mock driver sets that bit if it is asked to. The rows are 256 bytes apart, and 128 long."""
    for arch, gpu in (("sm_120", 3), ("sm_90a", 0)):
        x, w, r = empty((rows, 128))[:, :64], empty((8, 64)), empty((rows, 8))
        x.gpu = w.gpu = r.gpu = gpu
        with driver_has(map_bits=1 << 21):
            _, (only,) = run(gemm(arch=arch), x, w, r)
        assert only.map(0).type == (1 if cleared and arch == "sm_120" else 1 | 1 << 21)


def test_the_first_call_may_be_captured():
    capturing = driver().variable("capturing")
    capturing.value = 1
    try:
        assert names(run(gemm(name="captured"), *operands())[1]) == ["general0"]
    finally:
        capturing.value = 0


def test_threads_share_a_kernel_that_loads_once():
    kernel = Kernel([library(gemm(name="threaded"))])
    modules = driver().variable("module_count").value
    driver().take()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: kernel(*operands(m, 8, 8), stream=m), range(1, 400)))
    assert sorted((each.stream, each.words[64]) for each in driver().take()) == [
        (m, m) for m in range(1, 400)
    ]
    assert driver().variable("module_count").value == modules + 2


def test_a_library_links_only_the_c_library(tmp_path):
    path = tmp_path / "kernel.so"
    path.write_bytes(library(gemm()).image)
    dynamic = subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=True).stdout
    needed = {line.split("[")[1].split(".")[0] for line in dynamic.splitlines() if "(NEEDED)" in line}
    assert "libc" in needed
    assert all(
        name.startswith(("libc", "libm", "libdl", "libpthread", "ld-")) and "cuda" not in name
        for name in needed
    )

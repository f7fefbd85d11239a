"""Variants, frameworks, and saving and loading."""

import ctypes
import gc
import itertools
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fgc.backends.host.tables import KernelCode, generate_tables
from fgc.backends.size_class import SIZE_CLASSES, size_class
from fgc.runtime import Kernel, dlpack, frameworks, load
from fgc.runtime.elements import STORAGE
from fgc.runtime.kernel import _distance_to
from fgc.runtime.native import variant_code, variant_parts
from mock_cuda import (
    M,
    as_revision_1,
    counting,
    driver,
    empty,
    gemm,
    image,
    launch,
    library,
    operands,
    plan,
    tensor,
)

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")


def launched(kernel, *args, **options):
    driver().take()
    kernel(*args, **options)
    return [each.name.decode() for each in driver().take()]


def building_kernel():
    built = []

    def build(capability, variant):
        index, flipped = variant_parts(variant)
        built.append((SIZE_CLASSES[index], flipped))
        return library(gemm(*built[-1]))

    return Kernel([library(gemm())], build), built


def unwritten(m, n, k):
    return empty((m, k)), empty((n, k)), empty((m, n))


def test_size_classes():
    assert size_class(1, 32, 10**5, 4096) == "thin"
    assert size_class(1, 33, 192 * 28, 4096) == "tiny"
    assert size_class(1, 128, 192 * 28 + 1, 4096) == "short"
    assert size_class(1, 129, 192 * 49, 4096) == "small"
    assert size_class(1, 129, 192 * 49 + 1, 2048) == "deep"
    assert size_class(100, 129, 8, 2047) == "general"


def test_saved_kernels_keep_the_numbers_of_their_size_classes():
    assert SIZE_CLASSES[:7] == ("general", "thin", "small", "deep", "vast", "tiny", "short")


def test_every_m_up_to_4096_needs_at_most_six_variants():
    rows = [*range(1, 257), *range(257, 4097, 64), 4096]
    for batch, n, k in itertools.product((1, 3), (8, 768, 4096, 5376, 5377, 9000, 128256), (64, 2048, 14336)):
        assert len({"general", *(size_class(batch, m, n, k) for m in rows)}) <= 6


def test_the_entry_classifies_as_python_does_and_builds_each_variant_once():
    kernel, built = building_kernel()
    for m, n, k in itertools.product((32, 33, 128, 129, 1280), (8, 1728, 1736, 5376, 5384), (2040, 2048)):
        assert launched(kernel, *unwritten(m, n, k)) == [size_class(1, m, n, k) + "0"]
    assert sorted(built) == [(name, 0) for name in ("deep", "short", "small", "thin", "tiny")]


def test_transposed_operands_flip_their_views():
    kernel, built = building_kernel()
    x, w, r = operands()
    xt, wt = counting((64, 256)).T, counting((64, 128)).T
    cases = [(xt, w, "tiny1"), (xt, wt, "tiny3"), (x, wt, "tiny2"), (x, w, "tiny0"), (xt, w, "tiny1")]
    for a, b, name in cases:
        assert launched(kernel, a, b, r) == [name]
    assert launched(kernel, counting((64, 257))[:, 1:].T, w, r) == ["copy", "tiny1"]
    assert len(built) == 4


def test_threads_build_a_variant_once():
    kernel, built = building_kernel()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: kernel(*operands(16)), range(32)))
    assert built == [("thin", 0)]


def test_mock_builds_in_threads_leave_real_builds_on_the_real_driver():
    with ThreadPoolExecutor(3) as pool:
        images = list(pool.map(lambda name: image(gemm(name=name), {}), "abc"))
    assert all(driver().path.encode() in each for each in images)
    assert '"libcuda.so.1"' in generate_tables(gemm(), [KernelCode("copy", b""), KernelCode("gemm", b"")])


def test_an_empty_call_builds_nothing():
    kernel, built = building_kernel()
    assert (launched(kernel, *operands(0)), built) == ([], [])


def test_without_a_builder_the_nearest_variant_serves():
    kernel = Kernel([library(gemm(*variant)) for variant in [("general", 0), ("thin", 0), ("general", 2)]])
    x, w, r = operands()
    for _ in range(2):
        assert launched(kernel, *operands(16)) == ["thin0"]
        assert launched(kernel, x, w, r) == ["general0"]
        assert launched(kernel, counting((64, 256)).T, counting((64, 128)).T, r) == ["copy", "general2"]


A_UNALIGNED, B_UNALIGNED = 1 << 30, 1 << 31


@pytest.mark.parametrize(
    ("wanted", "nearest"),
    [
        (("thin", 0), ("general", 0)),
        (("thin", A_UNALIGNED | B_UNALIGNED), ("thin", A_UNALIGNED)),
        (("thin", B_UNALIGNED), ("general", B_UNALIGNED)),
        (("deep", B_UNALIGNED), ("deep", 0)),
        (("vast", B_UNALIGNED | 1), ("general", 1)),
    ],
)
def test_a_variant_for_unaligned_tensors_serves_only_calls_that_have_them(wanted, nearest):
    def code(size_class, flipped):
        return variant_code(SIZE_CLASSES.index(size_class), flipped)

    held = [("thin", A_UNALIGNED), ("general", B_UNALIGNED), ("general", 0), ("general", 1), ("deep", 0)]
    assert min((code(*each) for each in held), key=_distance_to(code(*wanted))) == code(*nearest)


def test_several_results_come_as_a_tuple_and_missing_ones_are_allocated():
    buffers = [
        tensor("x", "argument", "f16", M),
        tensor("a", "result", "i1", M),
        tensor("b", "result", "i64"),
    ]
    kernel = Kernel([library(plan(buffers, launch("one"), launch("two")))])
    given = empty((), "int64")
    a, b = kernel(empty((5,)), out=[None, given])
    assert (a.shape, a.dtype, b is given, kernel.launches) == ((5,), np.bool_, True, 2)


class Producer:
    """A tensor that offers nothing but DLPack."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        return dlpack.export(self, self.array.address, 0, self.array.shape, STORAGE["f16"], max_version)


class OldProducer(Producer):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize(
    ("stream", "handle"),
    [(None, 0), (9, 9), (SimpleNamespace(ptr=9), 9), (SimpleNamespace(__cuda_stream__=lambda: (0, 9)), 9)],
)
def test_any_dlpack_tensor(kind, stream, handle):
    x, w, r = map(kind, operands())
    driver().take()
    assert Kernel([library(gemm())])(x, w, r, out=r, stream=stream) is r
    (only,) = driver().take()
    assert (only.map(1).address, only.stream, w.streams) == (w.array.address, handle, [handle or 1])


def test_numpy_2_0_makes_a_capsule_from_before_dlpack_1(monkeypatch):
    owner = Producer(empty((4,)))
    monkeypatch.setattr(np, "__version__", "2.0.2")
    capsule = owner.__dlpack__(stream=None, max_version=(1, 0))
    assert (dlpack._name(capsule), dlpack.contents(capsule)[0].data) == (b"dltensor", owner.array.address)


def test_a_capsule_keeps_its_owner_alive_and_no_longer():
    owner = Producer(empty((4,)))
    capsule, alive = owner.__dlpack__(stream=None), weakref.ref(owner)
    del owner
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


@pytest.fixture
def torch(monkeypatch):
    """PyTorch, with CPU tensors that its exchange table reports as CUDA tensors."""
    torch = pytest.importorskip("torch")
    disguise = driver().library.disguise
    disguise.restype = ctypes.c_void_p
    table = disguise(ctypes.c_void_p(dlpack.capsule_address(torch.Tensor.__dlpack_c_exchange_api__)))
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(frameworks.FRAMEWORKS, kind, frameworks._ExchangingTorch(torch, table))
    return torch


def test_torch_tensors(torch):
    kernel = Kernel([library(gemm())])
    x, w, r = (torch.zeros(64, 80, dtype=torch.float16)[:, 8:72] for _ in range(3))
    driver().take()
    kernel(x, w, r, out=r)
    kernel(x, counting((64, 64)), r, out=r, stream=3)
    first, second = driver().take()
    assert (first.map(0).address, first.map(0).strides, first.stream) == (x.data_ptr(), (160,), 77)
    assert second.stream == 3

    weight = torch.nn.Parameter(w)
    with pytest.raises(ValueError, match=r"\(%w\) needs torch.no_grad"):
        kernel(x, weight, r, out=r)
    with torch.no_grad():
        assert launched(kernel, x, weight, r, out=r) == ["general0"]
    with pytest.raises(ValueError, match=r"\(%w\) needs resolve_neg"):
        kernel(x, w._neg_view(), r, out=r)
    with pytest.raises(TypeError, match=r"\(%w\) needs a dense tensor"):
        kernel(x, w.to_sparse(), r, out=r)


def shrunk(torch, size):
    """As FSDP leaves a parameter. The view needs 8320 bytes."""
    view = torch.zeros(65, 64, dtype=torch.float16)[1:]
    view.untyped_storage().resize_(size)
    return view


def fake(torch):
    with torch._subclasses.FakeTensorMode():
        return torch.zeros(65, 64, dtype=torch.float16)[1:]


def wrapper(torch):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    return torch.Tensor._make_wrapper_subclass(Wrapper, (64, 64), (64, 1), 64, dtype=torch.float16)


NO_MEMORY = {
    "freed": lambda torch: shrunk(torch, 0),
    "fake": fake,
    "wrapper": wrapper,
    "functional": lambda torch: torch._to_functional_tensor(shrunk(torch, 8320)),
    "zeros": lambda torch: torch._efficientzerotensor((65, 64), dtype=torch.float16)[1:],
}


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("kind", NO_MEMORY)
@pytest.mark.parametrize("path", ["exchange", "attributes", "revision 1"])
def test_a_torch_tensor_with_no_memory_is_refused(torch, kind, path):
    built = library(gemm())
    kernel = Kernel([as_revision_1(built) if path == "revision 1" else built])
    good, bad = shrunk(torch, 8320), NO_MEMORY[kind](torch)
    first = counting((64, 64)) if path == "attributes" else good
    driver().take()
    with pytest.raises(ValueError, match=r"\(%w\) needs memory of its own, got a \w+ with none"):
        kernel(first, bad, first, out=empty((64, 64)))
    with pytest.raises(ValueError, match="result 0 needs memory of its own"):
        kernel(first, first, first, out=bad)
    assert not driver().take()


def test_a_torch_tensor_must_lie_inside_its_storage(torch):
    kernel, r = Kernel([library(gemm())]), shrunk(torch, 8320)
    with pytest.raises(ValueError, match=r"\(%x\) needs a storage of 8320 bytes, got one of 8319"):
        kernel(shrunk(torch, 8319), shrunk(torch, 8320), r, out=r)
    assert launched(kernel, shrunk(torch, 8320), shrunk(torch, 8320), r, out=r) == ["general0"]
    repeated = torch.zeros(1, 64, dtype=torch.float16).expand(64, 64)
    assert launched(kernel, repeated, repeated, r, out=r) == ["general0"]
    assert launched(kernel, r[:0], repeated, r[:0], out=r[:0]) == []


def test_torch_s_storage_is_checked_in_c(torch, monkeypatch):
    x, r = shrunk(torch, 8320), shrunk(torch, 8320)
    assert type(frameworks._identify(x)) is frameworks._ExchangingTorch
    monkeypatch.setattr(frameworks._Torch, "_check_storage", None)
    assert launched(Kernel([library(gemm())]), x, x, r, out=r) == ["general0"]


def test_a_torch_stream_of_any_class(torch, monkeypatch):
    kernel, stream = Kernel([library(gemm())]), torch.Stream(stream_id=35, device_index=0, device_type=1)
    monkeypatch.setattr(
        torch.cuda, "Stream", lambda stream_id, **_: SimpleNamespace(cuda_stream=stream_id + 7)
    )
    driver().take()
    kernel(*operands(), stream=stream)
    assert [each.stream for each in driver().take()] == [42]
    for other in (torch.Stream("cpu"), torch.tensor(5), np.float32(5), np.array([5]), "5", -1, True):
        with pytest.raises(TypeError, match="stream needs a CUDA stream or its handle"):
            kernel(*operands(), stream=other)


@pytest.mark.parametrize("exchange", [True, False])
def test_torch_tensors_on_the_cpu_are_refused(exchange, monkeypatch):
    torch = pytest.importorskip("torch")
    if not exchange:
        monkeypatch.setitem(frameworks.FRAMEWORKS, torch.Tensor, frameworks._Torch(torch))
    x = torch.zeros(64, 64, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"\(%x\) needs a tensor on a CUDA device, got one on the CPU"):
        Kernel([library(gemm())])(x, x, x)


@pytest.fixture
def saved(tmp_path):
    Kernel([library(gemm()), library(gemm("thin"))]).save(tmp_path / "a b" / "kernel")
    return tmp_path / "a b" / "kernel"


def test_a_loaded_kernel_has_every_variant(saved):
    kernel = load(saved)
    assert (launched(kernel, *operands(16)), launched(kernel, *operands())) == (["thin0"], ["general0"])


def test_loading_imports_no_compiler_and_no_framework(saved):
    code = "import sys, fgc.runtime; print(fgc.runtime.load(sys.argv[1]).launches, *sys.modules)"
    words = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, text=True, check=True)
    launches, *modules = words.stdout.split()
    assert launches == "1"
    assert not {"xdsl", "sympy", "lark", "cutlass", "torch", "numpy", "fgc.compiler"} & set(modules)


def test_saving_replaces_a_saved_kernel(saved):
    Kernel([library(gemm())]).save(saved)
    assert sorted(path.name for path in saved.iterdir()) == ["manifest.json", "variant-0.so"]
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_saving_leaves_other_files_alone(saved, name):
    (saved / name).write_text("{}")
    with pytest.raises(FileExistsError, match="something other than a saved kernel"):
        Kernel([library(gemm())]).save(saved)
    with pytest.raises(FileExistsError):
        Kernel([library(gemm())]).save(saved / name)
    assert (saved / name).read_text() == "{}"


def test_a_failed_save_keeps_the_old_kernel(saved, monkeypatch):
    def full(*_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr("pathlib.Path.write_text", full)
        Kernel([library(gemm())]).save(saved)
    assert launched(load(saved), *operands(16)) == ["thin0"]
    assert list(saved.parent.iterdir()) == [saved]


def edit_manifest(**fields):
    def edit(directory):
        path = directory / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


@pytest.mark.parametrize(
    ("damage", "kind", "message"),
    [
        (lambda d: (d / "manifest.json").unlink(), FileNotFoundError, "is not a saved kernel"),
        (lambda d: (d / "manifest.json").write_bytes(b'{"format\xff'), ValueError, "is damaged"),
        (lambda d: (d / "variant-1.so").unlink(), FileNotFoundError, "variant-1.so is missing"),
        (lambda d: (d / "variant-1.so").write_bytes(b"\x7fELF"), ValueError, "checksum"),
        (edit_manifest(version=3), ValueError, "version 3, and this fgc reads 1 to 2: upgrade fgc"),
        (lambda d: (d / "manifest.json").write_text('{"a": 1, "a": 2}'), ValueError, "'a' is given twice"),
        (edit_manifest(format="other"), ValueError, "not the manifest of a saved kernel"),
        (edit_manifest(variants=[{"variant": "../x", "sha256": ""}]), ValueError, "no valid variants"),
    ],
)
def test_damage_is_reported(saved, damage, kind, message):
    damage(saved)
    with pytest.raises(kind, match=message):
        load(saved)

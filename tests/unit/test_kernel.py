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
from fgc.runtime import Kernel, dlpack, frameworks, load
from fgc.runtime.elements import STORAGE
from fgc.runtime.older_entry import nearest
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

    def build(capability, call):
        built.append(("thin" if call.sizes["M"] < 33 else "general", call.layouts))
        return library(gemm(*built[-1]))

    return Kernel([library(gemm())], build), built


def unwritten(m, n, k):
    return empty((m, k)), empty((n, k)), empty((m, n))


def test_the_builder_is_asked_once_for_each_call_s_sizes():
    asked, sizes = [], list(itertools.product((32, 33), (8, 1728), (2040, 2048)))
    kernel = Kernel([library(gemm())], lambda _, call: asked.append(call.sizes) or library(gemm("deep")))
    for m, n, k in sizes * 2:
        assert launched(kernel, *unwritten(m, n, k)) == ["deep0"]
    assert asked == [{"M": m, "N": n, "K": k} for m, n, k in sizes]


def test_a_kernel_that_has_forgotten_its_choices_makes_them_again(monkeypatch):
    monkeypatch.setattr("fgc.runtime.kernel._MOST_CHOICES", 2)
    kernel, built = building_kernel()
    for m in (8, 40, 16, 48) * 2:
        assert launched(kernel, *unwritten(m, 8, 8)) == ["thin0" if m < 33 else "general0"]
    assert len(built) == 8


def test_transposed_operands_flip_their_views():
    kernel, built = building_kernel()
    x, w, r = operands()
    xt, wt = counting((64, 256)).T, counting((64, 128)).T
    cases = [
        (xt, w, "general1"),
        (xt, wt, "general3"),
        (x, wt, "general2"),
        (x, w, "general0"),
        (xt, w, "general1"),
    ]
    for a, b, name in cases:
        assert launched(kernel, a, b, r) == [name]
    assert launched(kernel, counting((64, 257))[:, 1:].T, w, r) == ["copy", "general1"]
    assert len(built) == 4


def test_threads_build_a_variant_once():
    kernel, built = building_kernel()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: kernel(*operands(16)), range(32)))
    assert built == [("thin", 0)]


def test_mock_builds_in_threads_leave_real_builds_on_the_real_driver():
    with ThreadPoolExecutor(3) as pool:
        images = list(pool.map(lambda name: image(gemm(name=name)), "abc"))
    assert all(driver().path.encode() in each for each in images)
    assert '"libcuda.so.1"' in generate_tables(gemm(), [KernelCode("copy", b""), KernelCode("gemm", b"")])


def test_an_empty_call_builds_nothing():
    kernel, built = building_kernel()
    assert (launched(kernel, *operands(0)), built) == ([], [])


def test_without_a_builder_the_variant_with_the_least_estimate_serves():
    kernel = Kernel(
        [library(gemm(*variant)) for variant in [("general", 0), ("thin", 0), ("deep", 0), ("general", 2)]]
    )
    x, w, r = operands()
    for _ in range(2):
        assert launched(kernel, *operands(16)) == ["thin0"]
        assert launched(kernel, x, w, r) == ["general0"]
        assert launched(kernel, *unwritten(40, 8, 2048)) == ["deep0"]
        assert launched(kernel, counting((64, 256)).T, counting((64, 128)).T, r) == ["copy", "general2"]


A_UNALIGNED, B_UNALIGNED = 1 << 30, 1 << 31


@pytest.mark.parametrize(
    ("wanted", "serving"),
    [
        (("thin", 0), ("general", 0)),
        (("thin", A_UNALIGNED | B_UNALIGNED), ("thin", A_UNALIGNED)),
        (("thin", B_UNALIGNED), ("general", B_UNALIGNED)),
        (("deep", B_UNALIGNED), ("deep", 0)),
        (("vast", B_UNALIGNED | 1), ("general", 1)),
    ],
)
def test_an_older_variant_for_unaligned_tensors_serves_only_calls_that_have_them(wanted, serving):
    def code(size_class, flipped):
        return ("general", "thin", "small", "deep", "vast").index(size_class) + 256 * flipped

    held = [("thin", A_UNALIGNED), ("general", B_UNALIGNED), ("general", 0), ("general", 1), ("deep", 0)]
    libraries = [SimpleNamespace(variant=code(*each)) for each in held]
    assert nearest(libraries, code(*wanted)).variant == code(*serving)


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


def test_a_repeated_call_from_torch_runs_no_python_of_the_kernel_s(torch):
    kernel, _ = building_kernel()
    calls = [[torch.zeros(rows, 64, dtype=torch.float16) for rows in (m, 64, m)] for m in (16, 64)]
    first = [launched(kernel, *args, out=args[2]) for args in calls]
    kernel._frames = None
    references = [sys.getrefcount(each) for each in calls[0]]
    assert (
        [launched(kernel, *args, out=args[2]) for args in calls * 2]
        == first * 2
        == [["thin0"], ["general0"]] * 2
    )
    assert kernel(*calls[0], out=[calls[0][2]]) is calls[0][2]
    assert [sys.getrefcount(each) for each in calls[0]] == references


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


def test_a_loaded_kernel_gives_the_calls_made_so_far_the_same_variants(tmp_path):
    kernel = Kernel([library(gemm())], lambda *_: library(gemm("thin")))
    assert launched(kernel, *operands(256)) == ["thin0"]
    kernel.save(tmp_path)
    assert [launched(load(tmp_path), *operands(m)) for m in (256, 264)] == [["thin0"], ["general0"]]


def test_loading_imports_no_compiler_and_no_framework(saved):
    code = "import sys, fgc.runtime; print(fgc.runtime.load(sys.argv[1]).launches, *sys.modules)"
    words = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, text=True, check=True)
    launches, *modules = words.stdout.split()
    assert launches == "1"
    assert not {"xdsl", "sympy", "lark", "cutlass", "torch", "numpy", "fgc.compiler"} & set(modules)


def test_saving_replaces_a_saved_kernel(saved):
    Kernel([library(gemm())]).save(saved)
    assert sorted(path.name for path in saved.iterdir()) == ["manifest.json", "variant-0-sm_90a.so"]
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
        (lambda d: (d / "variant-1-sm_90a.so").unlink(), FileNotFoundError, "variant-1-sm_90a.so is missing"),
        (lambda d: (d / "variant-1-sm_90a.so").write_bytes(b"\x7fELF"), ValueError, "checksum"),
        (edit_manifest(version=4), ValueError, "version 4, and this fgc reads 1 to 3: upgrade fgc"),
        (lambda d: (d / "manifest.json").write_text('{"a": 1, "a": 2}'), ValueError, "'a' is given twice"),
        (edit_manifest(format="other"), ValueError, "not the manifest of a saved kernel"),
        (edit_manifest(variants=[{"variant": "../x", "sha256": ""}]), ValueError, "no valid variants"),
    ],
)
def test_damage_is_reported(saved, damage, kind, message):
    damage(saved)
    with pytest.raises(kind, match=message):
        load(saved)

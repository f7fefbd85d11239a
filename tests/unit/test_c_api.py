"""The C library and header of `fgc build`, on the mock driver."""

import contextlib
import ctypes
import dataclasses
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import mock_cuda
import numpy as np
import pytest
from c_callers import (
    DRIVER_ERROR,
    EXAMPLES,
    INVALID_ARGUMENT,
    WORKSPACE_TOO_SMALL,
    CLibrary,
    build_example,
    succeed,
)
from fgc.backends.host.build import compile_object, link_library, seal
from fgc.backends.host.c_api import CApi, library_file, variant_symbol
from fgc.backends.plan import Buffer
from fgc.dialects.core.dims import Facts
from fgc.dialects.core.types import Element
from fgc.runtime import load
from fgc.tools.cli import main
from mock_cuda import M, N, counting, driver, empty, gemm, launch, operands, plan, tensor

SIZES = {"M": 256, "N": 128, "K": 64}
COMPILERS = [["gcc", "-xc", "-std=c99"], ["g++", "-xc++", "-std=c++11"]]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def write(of, folder):
    api = CApi([of])
    variant = seal(mock_cuda.objects(of, api.variant_sources(0)), variant_symbol(0))
    (folder / api.header_file).write_text(api.header())
    (folder / library_file(api.header_file)).write_bytes(
        link_library([compile_object(api.sources(1)), variant])
    )
    return api.name


def opened(of, folder):
    write(of, folder)
    return CLibrary(folder)


def described(array, offset=0):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return array.address - offset * array.itemsize, offset, strides


@contextlib.contextmanager
def driver_has(**values):
    variables = {name: ctypes.c_int64.in_dll(driver().library, name) for name in values}
    for name, variable in variables.items():
        variable.value = values[name]
    yield
    for variable in variables.values():
        variable.value = 0


@pytest.fixture(autouse=True)
def _no_earlier_launches():
    driver().take()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return opened(gemm(), tmp_path_factory.mktemp("gemm"))


@pytest.fixture
def tensors():
    return [*operands(), empty((256, 128))]


@pytest.fixture
def arguments(library, tensors):
    return library.arguments(SIZES, map(described, tensors))


def assert_refused(status, message, code=INVALID_ARGUMENT):
    assert message in status.message.decode()
    assert status.code == code
    assert not driver().take()


def test_offsets_strides_swizzle_and_stream_reach_the_kernel(library, tensors):
    tensors[0] = counting((256, 96))[:, 8:72]
    arguments = library.arguments(SIZES, map(described, tensors, (8, 3, -5, 0)), swizzle=4)
    assert library.workspace_size(arguments) == 0
    assert not driver().take()
    succeed(library.launch(arguments, None, 0, 77))
    (launched,) = driver().take()
    assert [launched.map(i).address for i in range(4)] == [each.address for each in tensors]
    assert (launched.map(0).shape, launched.map(0).strides) == ((64, 256), (192,))
    assert launched.words[64:68] == [256, 128, 64, 4]
    assert launched.stream == 77


def test_the_workspace_holds_a_copy(library, tensors):
    tensors[0] = counting((256, 67))[:, 1:65]
    arguments = library.arguments(SIZES, map(described, tensors))
    size = library.workspace_size(arguments)
    assert size == 256 * 64 * 2
    memory = empty((size + 16,), "uint8")
    address = memory.address
    assert_refused(library.launch(arguments, None, size, None), "got a null pointer", WORKSPACE_TOO_SMALL)
    assert_refused(library.launch(arguments, address, 9, None), f"{size} bytes, got 9", WORKSPACE_TOO_SMALL)
    assert_refused(library.launch(arguments, address, -1, None), "a size of 0 or more, got -1")
    assert_refused(library.launch(arguments, address + 16, size, None), "a multiple of 256")
    with driver_has(host_address=address):
        assert_refused(library.launch(arguments, address, size, None), "the workspace needs CUDA memory")
    succeed(library.launch(arguments, address, size, None))
    _, launched = driver().take()
    assert launched.map(0).address == address
    assert np.array_equal(launched.map(0).array("float16"), tensors[0])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("size_M", -1, "@f: the call needs M to be from 0 to"),
        ("size_K", 2**63 - 1, "needs K to be from 0 to"),
        ("size_K", 2**31, "needs K to be at most 2147418111"),
        ("swizzle", -1, "needs a swizzle from 0 to 2147483647, got -1"),
        ("swizzle", 2**31, "needs a swizzle from 0 to 2147483647"),
        ("arg_w.data", None, "argument 1 (%w) needs memory for 8192 elements, got a null pointer"),
        ("result_0.data", None, "result 0 needs memory"),
        ("arg_x.data", 0x1001, "needs an address that is a multiple of 2"),
        ("arg_x.offset", 2**62, "needs an offset whose bytes fit in 64 bits"),
        ("result_0.strides", (0, 0), "needs its own address for each element"),
    ],
)
def test_both_functions_refuse_bad_arguments(library, arguments, path, value, message):
    member, _, field = path.rpartition(".")
    setattr(getattr(arguments, member) if member else arguments, field, value)
    assert_refused(library.query(arguments, ctypes.c_int64()), message)
    assert_refused(library.launch(arguments, None, 0, None), message)


def test_null_structures(library, arguments):
    assert_refused(library.launch(None, None, 0, None), "needs its arguments, got a null pointer")
    assert_refused(library.query(None, ctypes.c_int64()), "needs its arguments, got a null pointer")
    assert_refused(library.query(arguments, None), "needs a place for the size")


def test_an_empty_call_needs_no_memory(library):
    arguments = library.Arguments()
    assert library.workspace_size(arguments) == 0
    succeed(library.launch(arguments, None, 0, None))
    assert not driver().take()


def test_the_device_is_the_pointers(library, arguments, tensors):
    with driver_has(pointer_device=1):
        succeed(library.launch(arguments, None, 0, None))
    assert [each.context for each in driver().take()] == [101]
    with driver_has(pointer_device=2):
        assert_refused(library.launch(arguments, None, 0, None), "needs an sm_90a GPU", DRIVER_ERROR)
    with driver_has(next_device_address=tensors[1].address):
        assert_refused(
            library.launch(arguments, None, 0, None), "(%w) needs to be on device 0, as argument 0"
        )


def test_unknown_memory_passes_only_under_capture(library, arguments, tensors, request):
    with driver_has(host_address=tensors[0].address, pointer_device=1):
        assert_refused(library.launch(arguments, None, 0, None), "(%x) needs CUDA memory")
        driver().variable("capturing").value = 1
        driver().library.cuCtxPushCurrent_v2(ctypes.c_int64(101))
        request.addfinalizer(lambda: setattr(driver().variable("capturing"), "value", 0))
        request.addfinalizer(lambda: driver().library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_int64())))
        succeed(library.launch(arguments, None, 0, None))
    assert [each.context for each in driver().take()] == [101]


def test_a_missing_driver(tmp_path, tensors, monkeypatch):
    monkeypatch.setattr(driver(), "path", str(tmp_path / "missing.so"))
    library = opened(gemm(), tmp_path)
    arguments = library.arguments(SIZES, map(described, tensors))
    assert library.workspace_size(arguments) == 0
    assert_refused(library.launch(arguments, None, 0, None), "cannot load the CUDA driver", DRIVER_ERROR)


def test_threads_keep_their_own_messages(library):
    def message(swizzle):
        return library.launch(library.Arguments(swizzle=swizzle), None, 0, None).message

    swizzles = range(-400, 0)
    with ThreadPoolExecutor(4) as pool:
        assert [int(text.split()[-1]) for text in pool.map(message, swizzles)] == list(swizzles)


def test_scalars_and_packed_and_scaled_shapes(tmp_path):
    scalars = [Buffer(name, "argument", Element(name), None) for name in ("f32", "i1", "i32", "i64")]
    buffers = [
        *scalars,
        tensor("one", "argument", "f32"),
        tensor("q", "argument", "f4E2M1FN", M * 2, N),
        tensor("y", "result", "f32", M / 4),
    ]
    only = launch(sizes=("M", "N"), buffers=tuple(range(6)))
    library = opened(plan(buffers, only, facts=Facts((M / 4,))), tmp_path)
    one, q, y = empty((), "float32"), empty((16, 3), "uint8"), empty((2,), "float32")
    values = [1.5, True, -2, 2**40, described(one), described(q, 3), described(y)]
    succeed(library.launch(library.arguments({"M": 8, "N": 6}, values), None, 0, None))
    (bits,) = struct.unpack("I", struct.pack("f", 1.5))
    assert driver().take()[0].words[:10] == [8, 6, bits, 1, 2**32 - 2, 2**40, one.address, q.address, 3, 1]
    for sizes, message in [
        ({"M": 8, "N": 7}, "N to be a multiple of 2"),
        ({"M": 9, "N": 6}, "multiple of 4"),
    ]:
        assert_refused(library.launch(library.arguments(sizes, values), None, 0, None), message)


@pytest.mark.parametrize("compiler", COMPILERS, ids=["c", "c++"])
def test_libraries_of_any_names_share_a_program(tmp_path, compiler):
    names = ["int", "stream", "swizzle", "errno", "a.b", "a$b", "a_b", "a__b", "0", "$", "*/ #error ??/\n\\"]
    buffers = [
        *(tensor(name, "argument", "f32", "EOF", "NULL") for name in names),
        tensor("y", "result", "f32", "EOF"),
    ]
    functions = ["class", "run", "a.b", "a$b", "a_b", "*/ é" + "x" * 300]
    of = plan(buffers, launch())
    prefixes = [write(dataclasses.replace(of, name=name), tmp_path) for name in functions]
    includes = "".join(f'#include "{prefix}.h"\n' * 2 for prefix in prefixes)
    calls = "".join(
        f"{{ static {prefix}_arguments a; a.size_EOF = 1; a.arg_int.offset = a.arg_a_b.offset = 0;\n"
        f"  fgc_api_status s = {prefix}_launch(&a, NULL, 0, NULL); puts(s.message); }}\n"
        for prefix in prefixes
    )
    source = f"#include <errno.h>\n#include <stdio.h>\n{includes}int main(void) {{\n{calls}}}\n"
    link = ["-L.", "-Wl,-rpath,$ORIGIN", *(f"-l{prefix}" for prefix in prefixes)]
    subprocess.run([*compiler, *STRICT, "-", *link], input=source, text=True, cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "a.out"]).splitlines()
    fault = b": result 0 needs memory for 1 elements, got a null pointer"
    assert lines == [b"@" + name.encode()[:200] + fault for name in functions]


def test_headers_of_two_versions_do_not_mix():
    source = f"#define FGC_API_VERSION 0\n{CApi([gemm()]).header()}"
    done = subprocess.run([*COMPILERS[0], "-fsyntax-only", "-"], input=source, text=True, capture_output=True)
    assert "different versions" in done.stderr


def test_building_again_replaces_its_own_files_alone(tmp_path, capsys):
    source, folder = tmp_path / "renamed.mlir", tmp_path / "kernel"
    source.write_text((EXAMPLES / "bias_gelu.mlir").read_text().replace("@bias_gelu", "@class"))
    first = ["build", str(EXAMPLES / "bias_gelu.mlir"), "-o", str(folder)]
    assert main([*first, "--shape", "M=70,N=8,K=8"]) == 0
    header = (folder / "fgc_bias_gelu.h").read_text()
    assert "%w: tensor<N x K x bf16>" in header

    assert main(["build", str(source), "-o", str(folder)]) == 0
    files = {"manifest.json", "variant-0-sm_90a.so", "fgc_class.h", "libfgc_class.so"}
    assert {path.name for path in folder.iterdir()} == files
    assert load(folder).launches == 1
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", folder / "libfgc_class.so"], text=True)
    assert symbols.split()[2::3] == ["fgc_class_launch", "fgc_class_workspace_size"]

    (folder / "fgc_mine.h").write_text("int mine;\n")
    assert main(first) == 1
    assert "something other than a saved kernel" in capsys.readouterr().err
    assert {path.name for path in folder.iterdir()} == {*files, "fgc_mine.h"}


def test_the_example_links_without_python(tmp_path):
    needed = subprocess.check_output(["ldd", build_example(tmp_path)], text=True)
    assert str(tmp_path / "kernel" / "libfgc_bias_gelu.so") in needed
    assert "libpython" not in needed

"""The C library of `fgc build`, from C++ and through ctypes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_callers import INVALID_ARGUMENT, CLibrary, build_example, succeed
from fgc.tools.cli import main
from harness import DEVICE, FUSED, Guarded, flags, mnk, torch

SIZES = mnk(1100, 392, 136)


@pytest.fixture(scope="module", params=["cutedsl", "evt"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def library(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp(backend)
    (folder / "fused.mlir").write_text(FUSED.text)
    assert main(["build", str(folder / "fused.mlir"), "-o", str(folder / "kernel"), *flags(backend)]) == 0
    return CLibrary(folder / "kernel")


def described(value):
    if not isinstance(value, torch.Tensor):
        return float(value)
    return value.untyped_storage().data_ptr(), value.storage_offset(), tuple(value.stride())


def through(library, launch, swizzle=0):
    """`FUSED`, with the library for its kernel."""

    def kernel(*args, out):
        arguments = library.arguments(SIZES, map(described, [*args, *out]), swizzle)
        size = library.workspace_size(arguments)
        assert size > 0
        workspace, stream = Guarded((size,), np.dtype(np.uint8)), torch.cuda.Stream(DEVICE)
        torch.cuda.synchronize()
        succeed(launch(arguments, workspace.tensor.data_ptr(), size, stream.cuda_stream))
        stream.synchronize()
        workspace.read()

    program = FUSED.variant()
    program.kernel = kernel
    return program


def test_the_example_runs(backend, tmp_path):
    example = build_example(tmp_path, *flags(backend))
    done = subprocess.run([example], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "0 of 156000 elements are wrong\n"), done.stderr


def test_offsets_strides_and_swizzles(library):
    for layout, swizzle in [("window", 2), ("odd window", 3), ("contiguous", 2**31 - 1)]:
        through(library, library.launch, swizzle).run(SIZES, inputs=layout, outputs=layout)


def test_a_thread_with_no_context(library):
    with ThreadPoolExecutor(1) as pool:
        through(library, lambda *call: pool.submit(library.launch, *call).result()).run(SIZES)


def test_host_memory_is_refused(library):
    host = np.zeros(SIZES["N"], np.uint16)

    def launch(arguments, *rest):
        wrong = library.Arguments.from_buffer_copy(arguments)
        wrong.arg_b = host.ctypes.data, 0, (1,)
        size = library.workspace_size(wrong)
        workspace = torch.empty(size, dtype=torch.uint8, device=DEVICE)
        status = library.launch(wrong, workspace.data_ptr(), size, None)
        assert status.code == INVALID_ARGUMENT
        assert b"(%b) needs CUDA memory" in status.message
        return library.launch(arguments, *rest)

    through(library, launch).run(SIZES)

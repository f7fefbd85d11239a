"""Calls what `fgc build` writes: through ctypes, knowing only the header, and from the C++ example."""

import ctypes
import re
import shutil
import subprocess
from ctypes import c_bool, c_char, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

import pytest
from fgc.tools.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
OK, INVALID_ARGUMENT, WORKSPACE_TOO_SMALL, DRIVER_ERROR = range(4)
_SCALARS = {"float": c_float, "bool": c_bool, "int32_t": c_int32, "int64_t": c_int64}


class Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 1024))


def _structure(fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


def _member_type(declaration):
    if declaration in _SCALARS:
        return _SCALARS[declaration]
    strides = [("strides", c_int64 * int(rank)) for rank in re.findall(r"strides\[(\d+)\]", declaration)]
    return _structure([("data", c_void_p), ("offset", c_int64), *strides])


class CLibrary:
    """The library in a folder. `Arguments` is its header's structure."""

    def __init__(self, folder):
        (header,) = folder.glob("*.h")
        name = header.stem
        body = header.read_text().partition(f"}} {name}_arguments;")[0].rpartition("typedef struct {")[2]
        members = re.findall(r"^  (\w.*) (\w+);$", body, re.MULTILINE)
        self.Arguments = _structure([(member, _member_type(declaration)) for declaration, member in members])
        library = ctypes.CDLL(str(folder / f"lib{name}.so"), ctypes.RTLD_GLOBAL)
        self.query, self.launch = library[f"{name}_workspace_size"], library[f"{name}_launch"]
        self.query.restype = self.launch.restype = Status
        self.query.argtypes = ctypes.POINTER(self.Arguments), ctypes.POINTER(c_int64)
        self.launch.argtypes = ctypes.POINTER(self.Arguments), c_void_p, c_int64, c_void_p

    def arguments(self, sizes, values, swizzle=0):
        """`values` has the arguments and the results: a number, or a tensor's data, offset and strides."""
        arguments = self.Arguments(**{f"size_{name}": size for name, size in sizes.items()}, swizzle=swizzle)
        members = [name for name, _ in self.Arguments._fields_ if name.startswith(("arg", "result"))]
        for member, value in zip(members, values, strict=True):
            setattr(arguments, member, value[:2] if isinstance(value, tuple) and not value[2] else value)
        return arguments

    def workspace_size(self, arguments):
        size = c_int64(-1)
        succeed(self.query(arguments, size))
        return size.value


def succeed(status):
    assert (status.code, status.message) == (OK, b"")


def build_example(folder, *flags):
    """Builds examples/cpp in `folder`, and returns the program."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    if not shutil.which("nvcc") and not Path("/usr/local/cuda/bin/nvcc").exists():
        pytest.skip("needs the CUDA toolkit")
    kernel, build = folder / "kernel", folder / "build"
    assert main(["build", str(EXAMPLES / "bias_gelu.mlir"), "-o", str(kernel), *flags]) == 0
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", build, f"-DFGC_KERNEL_DIR={kernel}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "bias_gelu"

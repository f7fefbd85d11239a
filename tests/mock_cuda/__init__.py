"""Runs the native entry without a GPU: a mock driver, and NumPy arrays that pass for CUDA tensors."""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from fgc.backends.formula import COPIES, FORMULAS, Formula
from fgc.backends.host import build, tables
from fgc.backends.plan import Buffer, Launch, LayoutCheck, Piece, Plan, View
from fgc.backends.variant import LayoutFlag, unpack_layouts
from fgc.dialects.core.dims import Dim, Facts
from fgc.dialects.core.types import Element
from fgc.runtime import frameworks
from fgc.runtime.elements import numpy_dtype
from fgc.runtime.native import load_library

M, N, K, ZERO, ONE = map(Dim.of, ("M", "N", "K", 0, 1))
_MAX_LAUNCHES = 4096


@dataclass
class TensorMap:
    address: int
    type: int
    swizzle: int
    shape: tuple
    strides: tuple
    box: tuple
    row_step: int = 1

    def array(self, dtype):
        """The memory that the map describes, slowest dimension first."""
        strides = (np.dtype(dtype).itemsize, *self.strides)
        extent = (
            sum(stride * (size - 1) for stride, size in zip(strides, self.shape, strict=True)) + strides[0]
        )
        memory = (ctypes.c_char * extent).from_address(self.address)
        return np.ndarray(self.shape[::-1], dtype, memory, strides=strides[::-1])


class Launched(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 32),
        *(
            (name, ctypes.c_int64)
            for name in ("context", "stream", "grid", "block", "shared", "cluster", "pdl")
        ),
        ("words", ctypes.c_int64 * 512),
    )

    def map(self, index):
        words = self.words[16 * index : 16 * index + 16]
        address, kind, rank, swizzle = words[:4]
        *box, row_step = np.array(words[13:]).view(np.uint32).tolist()
        shape, strides = tuple(words[4 : 4 + rank]), tuple(words[9 : 8 + rank])
        return TensorMap(address, kind, swizzle, shape, strides, tuple(box[:rank]), row_step)


class Driver:
    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        self.path = str(Path(self._directory.name, "libmock.so"))
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", self.path], check=True)
        self.library = ctypes.CDLL(self.path)

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def take(self):
        """The launches since the last call."""
        count = self.variable("launch_count")
        recorded = (Launched * _MAX_LAUNCHES).in_dll(self.library, "launches")[: count.value]
        count.value = 0
        return [Launched.from_buffer_copy(each) for each in recorded]

    def context(self):
        current = ctypes.c_int64()
        self.library.cuCtxGetCurrent(ctypes.byref(current))
        return current.value

    @contextlib.contextmanager
    def inside(self, context):
        self.library.cuCtxPushCurrent_v2(ctypes.c_int64(context))
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_int64()))

    def reset(self, device=0):
        """As cudaDeviceReset does, with the allocation after it that brings the primary context back."""
        self.library.cuDevicePrimaryCtxReset(device)
        self.library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_int64()), device)


def green(multiprocessors, device=0):
    """The handle of a context that has some of a device's SMs."""
    return 1000 * multiprocessors + 100 + device


def stream_in(context):
    return context << 32 | 9


_driver, _starting = functools.cache(Driver), threading.Lock()
_entry = functools.cache(build.build_entry)


def driver():
    with _starting:
        return _driver()


def image(plan):
    return build.link_library(objects(plan))


def objects(plan, extra=None):
    """The plan's native entry, on the mock driver. A kernel's name is its launch's source."""
    names = ["copy", *(launch.source for launch in plan.launches)]
    kernels = [tables.KernelCode(name, name.encode() + b"\0") for name in names]
    # Builds run in threads, so nothing that a real build reads may be patched, even for a moment.
    source = tables.generate_tables(plan, kernels).replace(tables.DRIVER, driver().path)
    files = {"tables.c": source.encode(), **(extra or {})}
    return [build.plan_object(plan, kernels, files), _entry()]


@functools.cache
def library(plan):
    return load_library(image(plan))


def as_revision_1(library):
    """The same code, labelled so that it gets the guards of kernels that older releases saved."""
    return load_library(library.image.replace(b'"entry": 2', b'"entry": 1'))


def named(plan, extra=None):
    """Stands in for `build_objects`. Each kernel is named for its architecture and its tile."""
    launches = tuple(replace(each, source=f"{plan.arch} {tile_of(each.source)}") for each in plan.launches)
    return objects(replace(plan, launches=launches), extra), []


def tile_of(source):
    """As in "128x256", with a "k" after it for stream-K."""
    found = re.search(r"tile_m=(\d+), tile_n=(\d+)|Tile<(\d+), (\d+)", source)
    return "x".join(filter(None, found.groups())) + "k" * ("stream_k=True" in source) if found else "rows"


def builds_named(monkeypatch, record=lambda plan: None):
    """Whatever fgc builds goes through `named`, with no cubins to judge its tiles by."""
    monkeypatch.setattr(
        "fgc.compiler.driver.build.build_objects", lambda plan, extra: record(plan) or named(plan, extra)
    )
    monkeypatch.setattr(
        "fgc.compiler.driver.build.launch_footprints", lambda plan: [None] * len(plan.launches)
    )


class Fake(np.ndarray):
    """Host memory that claims to be on a GPU."""

    gpu = 0

    @property
    def address(self):
        return self.ctypes.data if self.size else 0


def empty(shape, dtype="float16", gpu=0):
    dtype = numpy_dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.full(size + 256, 0xFF, np.uint8)
    start = -memory.ctypes.data % 256
    array = memory[start : start + size].view(dtype).reshape(shape).view(Fake)
    array.gpu = gpu
    return array


def counting(shape, dtype="float16"):
    array = empty(shape, dtype)
    array[...] = (np.arange(array.size) % 2039).reshape(shape)
    return array


class FakeFramework(frameworks.Framework):
    def __init__(self):
        self.workspaces, self.allocated = [], []

    def describe(self, frame, index, tensor):
        strides = [stride // tensor.itemsize for stride in tensor.strides]
        frame.set_tensor(index, tensor.address, tensor.gpu, tensor.dtype.name, tensor.shape, strides)

    def allocate(self, shape, dtype, device, stream):
        self.allocated.append(memory := empty(shape, dtype, device))
        return memory

    def workspace(self, size, device, stream):
        memory = self.allocate((size,), "uint8", device, stream)
        self.workspaces.append(memory)
        return memory, memory.address


framework = frameworks.FRAMEWORKS[Fake] = FakeFramework()


def tensor(name, role, element, *shape):
    return Buffer(name, role, Element(element), tuple(map(Dim.of, shape)))


def matrix_view(buffer, rows, columns, exchanged=False, **options):
    dims = ((Piece(1, ONE, columns),), (Piece(0, ONE, rows),))
    return View(buffer, (ZERO, ZERO), dims[::-1] if exchanged else dims, (64, 16), 128, **options)


def launch(source="kernel", **fields):
    shape = {"threads": 384, "cluster": 1, "shared_bytes": 0, "work": ONE, "spread": ONE}
    return Launch(source, **shape | {"views": (), "sizes": (), "buffers": ()} | fields)


def plan(buffers, *launches, **fields):
    defaults = {"name": "f", "arch": "sm_90a", "layouts": frozenset(), "facts": Facts(), "derived": ()}
    defaults |= {"cycles": COPIES, "in_place": frozenset(), "paddings": ()}
    return Plan(buffers=tuple(buffers), launches=launches, **defaults | fields)


CYCLES = {
    "general": 1000 + COPIES * 100,
    "thin": FORMULAS.where(Formula.size("M") < 33, 500, 2000) + COPIES * 100,
    "deep": FORMULAS.where(Formula.size("K") > 2047, 800, 2000) + COPIES * 100,
}


def gemm(kind="general", flipped=0, **fields):
    """The plan of x wᵀ + r, whose result may be written over r. `kind` names its estimate in `CYCLES`."""
    buffers = [
        tensor("x", "argument", "f16", M, K),
        tensor("w", "argument", "f16", N, K),
        tensor("r", "argument", "f16", M, N),
        tensor("y", "result", "f16", M, N),
    ]
    views = (
        matrix_view(0, M, K, flipped & 1),
        matrix_view(1, N, K, flipped & 2),
        matrix_view(2, M, N),
        matrix_view(3, M, N, written=True),
    )
    only = launch(
        f"{kind}{flipped}",
        cluster=2,
        shared_bytes=200_000,
        work=M.ceildiv(256) * N.ceildiv(128),
        views=views,
        sizes=("M", "N", "K"),
        limited=(M, N, K),
    )
    defaults = {
        "layouts": unpack_layouts(flipped),
        "cycles": CYCLES[kind],
        "in_place": frozenset({(3, 2)}),
        "layout_checks": (
            LayoutCheck(matrix_view(0, M, K), LayoutFlag(0, "a_transposed")),
            LayoutCheck(matrix_view(1, N, K), LayoutFlag(0, "b_transposed")),
        ),
    }
    return plan(buffers, only, **defaults | fields)


def operands(m=256, n=128, k=64):
    return counting((m, k)), counting((n, k)), counting((m, n))

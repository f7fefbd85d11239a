"""Runs programs on the GPU with every tensor inside guard bands, and checks every element.

Importing it skips the module that does so, unless there is PyTorch and a GPU that fgc supports.
"""

import contextlib
import functools
import math
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from fgc import compiler
from fgc.backends.targets import TARGETS, own_arch
from fgc.compiler import CompileError, parse
from fgc.compiler.check import check
from fgc.compiler.inputs import random_inputs
from fgc.compiler.storage import from_storage, to_storage
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects.core.types import type_of
from fgc.dialects.reference.arguments import shape_of
from fgc.dialects.reference.types import DTYPES
from fgc.runtime import SlowPathWarning
from under_test import ARCH, BACKEND, GPU, TARGET, arch_of, needs_hopper

if GPU is None or own_arch(GPU) is None:
    pytest.skip("needs a GPU that fgc supports", allow_module_level=True)
torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICE = "cuda"
default_backend_only = pytest.mark.skipif(BACKEND == "evt", reason="the evt backend cannot run this")
hopper_only = pytest.mark.skipif(not TARGET.wgmma, reason=f"{ARCH} has no such schedule")
COPIES = TARGET.wgmma or TARGET.tcgen05
"""Whether operands move by TMA, so that some layouts are copied."""
NAN = 0xFF
"""A byte that makes NaN in every float type that has one."""
_GUARD_BYTES = 4096
_TCGEN05_REFUSALS = (
    "cannot run a grouped GEMM on Blackwell",
    "takes only MX and NVFP4 scales",
    "cannot mix i8 and ui8",
    "no integer GEMM on sm_103a",
    "needs fp4 operands whose pairs lie along K",
    "cannot take a part of a part of an operand",
    "cannot pin (epilogue_n|input_stages|output_stages|raster_swizzle|raster_order)",
    "mainloop=tcgen05 has no field|has no mma_sync mainloop",
    "(tile_m|tile_n|cluster_m|cluster_n|pingpong|split_k|swap|dynamic|mainloop) must be .* on Blackwell's",
)
"""The limits that docs/blackwell.md lists. Any other error fails a test."""


def arch_for(backend):
    """The architecture under test. Skips the test if the backend has no kernels for it."""
    return arch_of(backend) or pytest.skip(f"the {backend} backend has no kernels for {ARCH}")


def compile(program, *, backend=BACKEND, **options):
    """fgc's, for the architecture under test. Skips the test if that cannot have the pinned schedule."""
    arch, pins = options.pop("arch", None) or arch_for(backend), options.get("schedule") or {}
    if backend == "evt" and pins.get("row_reduce") == "cluster":
        pytest.skip("the evt backend has no cluster form")
    is_sm100 = pins.get("mainloop") == "tcgen05" or (TARGETS[arch].tcgen05 and pins.keys() == {"row_reduce"})
    if backend == "cutedsl" and needs_hopper(pins) and not (TARGETS[arch].wgmma or is_sm100):
        pytest.skip(f"{arch} has no such schedule")
    with skipping_refusals(backend, arch):
        return compiler.compile(program, backend=backend, arch=arch, **options)


@contextlib.contextmanager
def skipping_refusals(backend, arch):
    """The EVT backend's tcgen05 kernels take fewer products and schedules than Hopper's."""
    try:
        yield
    except CompileError as fault:
        refused = any(re.search(each, fault.message) for each in _TCGEN05_REFUSALS)
        if backend == "evt" and TARGETS[arch].tcgen05 and refused:
            pytest.skip(fault.message)
        raise


def flags(backend=BACKEND):
    """For `fgc`, to build for the architecture under test."""
    return ["--backend", backend, "--arch", arch_for(backend)]


def _row_major(shape, padding=0, step=1):
    padded = [*shape[:-1], shape[-1] * step + padding] if shape else []
    strides = [math.prod(padded[axis + 1 :]) for axis in range(len(shape))]
    return [*strides[:-1], step] if shape else []


def _exchanged(items):
    return [*items[:-2], *items[-2:][::-1]]


LAYOUTS = {
    "contiguous": lambda shape: (0, _row_major(shape)),
    "window": lambda shape: (32, _row_major(shape, 16 + -sum(shape[-1:]) % 16)),
    "odd window": lambda shape: (5, _row_major(shape, 3)),
    "off by one": lambda shape: (1, _row_major(shape)),
    "every other": lambda shape: (0, _row_major(shape, step=2)),
    "transposed": lambda shape: (0, _exchanged(_row_major(_exchanged(shape)))),
    "repeated rows": lambda shape: (0, [0, *_row_major(shape)[1:]][: len(shape)]),
    "repeated columns": lambda shape: (0, [*_row_major(shape)[:-1], 0][: len(shape)]),
}
"""Each gives a shape's offset and strides, in elements."""


def torch_dtype(dtype):
    return getattr(torch, np.dtype(dtype).name)


def to_torch(array):
    stored = np.array(to_storage(array), order="C")
    tensor = torch.empty(stored.shape, dtype=torch_dtype(stored.dtype), device=DEVICE)
    words = torch.from_numpy(stored.view(f"i{stored.itemsize}"))
    tensor.view(words.dtype).copy_(words)
    return tensor


def to_numpy(tensor):
    dtype = next(each for each in DTYPES.values() if f"torch.{each.name}" == str(tensor.dtype))
    words = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
    return words.cpu().numpy().view(dtype)


class Guarded:
    """A tensor inside a larger buffer whose every other byte is `fill`."""

    def __init__(self, shape, dtype, layout="contiguous", values=None, fill=NAN):
        offset, strides = LAYOUTS[layout](shape)
        reach = sum(stride * max(size - 1, 0) for stride, size in zip(strides, shape, strict=True))
        self._fill, size = fill, dtype.itemsize
        self._before = np.full(2 * _GUARD_BYTES + (offset + reach + 1) * size, fill, np.uint8)
        start, byte_strides = _GUARD_BYTES + offset * size, [stride * size for stride in strides]
        self._view = lambda memory: np.ndarray(shape, f"u{size}", memory, start, byte_strides)
        if values is not None:
            self._view(self._before)[...] = values.view(f"u{size}")
        self.values, self._dtype = self._view(self._before).copy().view(dtype), dtype
        self._memory = torch.tensor(self._before, device=DEVICE)
        self.tensor = self._memory.view(torch_dtype(dtype)).as_strided(shape, strides, start // size)

    def unchanged(self):
        return np.array_equal(self._memory.cpu().numpy(), self._before)

    def read(self):
        after = self._memory.cpu().numpy().copy()
        words = self._view(after).copy()
        self._view(after.view())[...] = int.from_bytes(bytes([self._fill]) * self._dtype.itemsize)
        outside = np.flatnonzero(after != self._fill) - _GUARD_BYTES
        assert not outside.size, f"{outside.size} bytes outside a result were written, first {outside[:8]}"
        assert self._dtype != np.bool_ or words.max(initial=0) <= 1, "an i1 result is not all 0 and 1"
        return words.view(self._dtype)


class Program:
    """A program and how to compile it. Its kernel is built at the first use, with `jit=False` by default."""

    def __init__(self, text, **options):
        self.text, self.options = text, {"jit": False, "backend": BACKEND} | options
        self.module = parse(text)
        self.function = epi_function(self.module, None)
        self.result_types = [type_of(value) for value in self.function.returned]

    @staticmethod
    def example(name, **options):
        return Program((EXAMPLES / f"{name}.mlir").read_text(), **options)

    def variant(self, **options):
        return Program(self.text, **self.options | options)

    @functools.cached_property
    def kernel(self):
        with self.reporting({}):
            return compile(self.module, **self.options)

    @contextlib.contextmanager
    def reporting(self, sizes):
        try:
            yield
        except Exception as failure:
            failure.add_note(f"{self.text}\nsizes: {sizes}\noptions: {self.options}")
            raise

    def inputs(self, sizes, seed=0, dyadic=False):
        return random_inputs(self.module, sizes, seed, dyadic=dyadic)

    def tensors(self, args):
        return [to_torch(arg) if isinstance(arg, np.ndarray) else arg for arg in args]

    def outputs(self, sizes, layout="contiguous", fill=NAN):
        stored = (
            to_storage(np.empty(shape_of(each, sizes), DTYPES[each.element])) for each in self.result_types
        )
        return [Guarded(array.shape, array.dtype, layout, fill=fill) for array in stored]

    def check(self, args, results):
        """`results` are PyTorch tensors or NumPy arrays, as a kernel stores them."""
        arrays = [each if isinstance(each, np.ndarray) else to_numpy(each) for each in listed(results)]
        pairs = zip(arrays, self.result_types, strict=True)
        results = [from_storage(array, each.element) for array, each in pairs]
        with self.reporting([np.shape(arg) for arg in args]):
            check(self.module, args, results, fast_math=self.options.get("fast_math", False))

    def run(
        self, sizes, *, seed=0, dyadic=False, inputs="contiguous", outputs="contiguous", twice=False, given=()
    ):
        """Checks one call and returns its arguments and results. `twice` also wants the same bits again.

        `given` maps some arguments' numbers to their values.
        """
        with self.reporting(f"{sizes}, seed {seed}, {inputs} inputs, {outputs} outputs"):
            args, guards = self.inputs(sizes, seed, dyadic), {}
            args = [dict(given).get(index, arg) for index, arg in enumerate(args)]
            tensors = list(args)
            for index, (arg, argument) in enumerate(zip(args, self.function.body.args, strict=True)):
                if isinstance(arg, np.ndarray):
                    stored = to_storage(arg)
                    guards[index] = guard = Guarded(stored.shape, stored.dtype, inputs, stored)
                    args[index] = from_storage(guard.values, type_of(argument).element)
                    tensors[index] = guard.tensor
            results = self._call(tensors, self.outputs(sizes, outputs))
            again = self._call(tensors, self.outputs(sizes, outputs, fill=0x01)) if twice else results
            assert not (changed := [i for i, g in guards.items() if not g.unchanged()]), (
                f"inputs {changed} changed"
            )
        self.check(args, results)
        with self.reporting(sizes):
            assert [each.tobytes() for each in again] == [each.tobytes() for each in results], "the bits vary"
        return args, results

    def _call(self, tensors, outputs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SlowPathWarning)
            self.kernel(*tensors, out=[output.tensor for output in outputs])
        return [output.read() for output in outputs]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def mnk(m, n, k):
    return {"M": m, "N": n, "K": k}


def extra_bytes(call):
    """The most GPU memory that `call` holds at once, beyond what it returns."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    results = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra


POINTWISE = Program("""
epi.func @pointwise(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %r: tensor<M x N x bf16>,
                    %b: tensor<N x bf16>, %c: tensor<M x 1 x f32>, %alpha: f32) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %scaled = epi.mul %acc, %alpha
  %z = epi.add %scaled, %b
  %act = epi.relu %z
  %weighted = epi.mul %act, %c
  %sum = epi.add %weighted, %r
  %half = epi.mul %sum, 0.5
  %y = epi.cast %half {to = bf16}
  epi.return %y, %z
}""")

FUSED = Program("""
epi.func @fused(%x: tensor<M x K x bf16>, %w: tensor<2*N x K x bf16>, %r: tensor<M x N x bf16>,
                %b: tensor<N x bf16>, %c: tensor<M x 1 x f32>, %alpha: f32) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %gate, %up = epi.split %acc {axis = 1}
  %z = epi.add %gate, %b
  %act = epi.relu %z
  %gated = epi.mul %act, %up
  %weighted = epi.mul %gated, %c
  %scaled = epi.mul %r, %alpha
  %sum = epi.add %weighted, %scaled
  %half = epi.mul %sum, 0.5
  %y = epi.cast %half {to = bf16}
  %rows = epi.reduce %half {kind = "max", axes = [1]}
  %columns = epi.reduce %half {kind = "sum", axes = [0]}
  epi.return %y, %rows, %columns
}""")
"""Takes the arguments of `POINTWISE`, and adds a contraction and reductions that need workspace."""

both_programs = pytest.mark.parametrize("program", [POINTWISE, FUSED], ids=["pointwise", "fused"])
ALIGNED = mnk(264, 264, 136)

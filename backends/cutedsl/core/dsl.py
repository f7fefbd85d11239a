"""Everything that fgc uses of CuTeDSL, so that differences between its releases stay in this file.

Device code is plain Python that runs once, while CuTeDSL traces it. A `Value` stands for a register;
`when` and `loop` emit control flow, and Python's own `if` and `for` specialise and unroll.
"""

# pyright: reportAttributeAccessIssue=false, reportMissingImports=false, reportMissingModuleSource=false
# pyright: reportFunctionMemberAccess=false

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Protocol

import cutlass
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf
from cutlass._mlir.dialects import math as mlir_math
from cutlass.base_dsl.compiler import DumpDir

from ...targets import Target

_TARGET = ContextVar[Target]("target")
_CONSTRAINTS = {"f32": "f", "i64": "l", "i1": "b"}


def target() -> Target:
    """That of the kernel being traced."""
    return _TARGET.get()


def _type(element: str) -> Any:
    if element == "f32":
        return ir.F32Type.get()
    return ir.IntegerType.get_signless({"i1": 1, "i64": 64}.get(element, 32))


class Value:
    """One thread's value. Types narrower than 32 bits, `i1` excepted, are their bits, zero-extended.

    On integers the operators are for addresses: `//`, `%` and `>>` are unsigned, and an i32 that meets
    an i64 is zero-extended. Comparisons are signed.
    """

    __slots__ = ("element", "handle", "unrounded")

    def __init__(self, handle: Any, element: str) -> None:
        self.handle = handle
        self.element = element
        self.unrounded: Value | None = None  # the f32 that a cast rounded, so that a store can cast in pairs

    def _pair(self, other: Value | float) -> tuple[Value, Value]:
        if not isinstance(other, Value):
            widen = self.element == "i32" and other >= 1 << 32
            other = constant(other, "i64" if widen else self.element)
        if {self.element, other.element} == {"i32", "i64"}:
            return self.to("i64"), other.to("i64")
        return self, other

    def binary(self, name: str, other: Value | float) -> Value:
        """Applies the op of this name in MLIR's `arith` dialect."""
        a, b = self._pair(other)
        return Value(getattr(arith, name)(a.handle, b.handle), a.element)

    def multiply_high(self, other: Value) -> Value:
        """The upper half of the unsigned product."""
        a, b = self._pair(other)
        return Value(arith.MulUIExtendedOp(a.handle, b.handle).high, a.element)

    def _arithmetic(self, name: str, other: Value | float, neutral: int) -> Value:
        if self.element == "f32":
            return self.binary(name + "f", other)
        return self if isinstance(other, int) and other == neutral else self.binary(name + "i", other)

    def __add__(self, other: Value | float) -> Value:
        return self._arithmetic("add", other, 0)

    def __sub__(self, other: Value | float) -> Value:
        return self._arithmetic("sub", other, 0)

    def __rsub__(self, other: float) -> Value:
        return constant(other, self.element) - self

    def __mul__(self, other: Value | float) -> Value:
        return self._arithmetic("mul", other, 1)

    def __floordiv__(self, other: Value | int) -> Value:
        return self if other == 1 else self.binary("divui", other)

    def __rfloordiv__(self, other: int) -> Value:
        return constant(other, self.element) // self

    def __mod__(self, other: Value | int) -> Value:
        return self.binary("remui", other)

    def __and__(self, other: Value | int) -> Value:
        return self if other is True else self.binary("andi", other)

    def __or__(self, other: Value | int) -> Value:
        return self.binary("ori", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.binary("xori", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.binary("shli", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.binary("shrui", other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def compare(self, predicate: str, other: Value | float) -> Value:
        """Compares by a predicate of MLIR's `arith.cmpi` or `arith.cmpf`."""
        a, b = self._pair(other)
        if self.element == "f32":
            return Value(arith.cmpf(arith.CmpFPredicate[predicate.upper()], a.handle, b.handle), "i1")
        return Value(arith.cmpi(arith.CmpIPredicate[predicate], a.handle, b.handle), "i1")

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("olt" if self.element == "f32" else "slt", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare("ogt" if self.element == "f32" else "sgt", other)

    def equals(self, other: Value | float) -> Value:
        return self.compare("oeq" if self.element == "f32" else "eq", other)

    def convert(self, name: str, element: str) -> Value:
        """Applies the conversion of this name in MLIR's `arith` dialect."""
        return Value(getattr(arith, name)(_type(element), self.handle), element)

    def to(self, element: str) -> Value:
        """Zero-extends or truncates an integer to i32 or i64."""
        if element == self.element:
            return self
        return self.convert("trunci" if self.element == "i64" else "extui", element)

    def view(self, element: str) -> Value:
        """The same bits as another type."""
        if (element == "f32") != (self.element == "f32"):
            return self.convert("bitcast", element)
        return Value(self.handle, element)

    def select(self, chosen: Value | float, other: Value | float) -> Value:
        if isinstance(chosen, Value):
            chosen, other = chosen._pair(other)
        else:
            other, chosen = as_value(other)._pair(chosen)
        return Value(arith.select(self.handle, chosen.handle, other.handle), chosen.element)


def constant(number: float, element: str) -> Value:
    kind = _type(element)
    if element == "f32":
        return Value(arith.ConstantOp(kind, ir.FloatAttr.get(kind, float(number))).result, element)
    half = 1 << kind.width - 1
    signed = (int(number) + half) % (2 * half) - half
    return Value(arith.ConstantOp(kind, ir.IntegerAttr.get(kind, signed)).result, element)


def as_value(number: Value | float, element: str = "i32") -> Value:
    return number if isinstance(number, Value) else constant(number, element)


def all_of(conditions: Iterable[Value]) -> Value:
    return functools.reduce(operator.and_, conditions, as_value(1, "i1"))


def wide(number: Value | int) -> Value:
    return as_value(number).to("i64")


def narrow(number: Value) -> Value:
    return number.to("i32")


def library(name: str, *operands: Value) -> Value:
    """Calls an f32 function of MLIR's `math` dialect, which lowers to libdevice."""
    return Value(getattr(mlir_math, name)(*(operand.handle for operand in operands)), "f32")


def asm(
    text: str,
    operands: Sequence[Value | int] = (),
    results: Sequence[str] = (),
    *,
    pure: bool = False,
    tied: int = 0,
) -> list[Value]:
    """Inline PTX. `$0`, `$1`, ... are the results, then the operands; the first `tied` share registers."""
    values = [as_value(operand) for operand in operands]
    constraints = ["=" + _CONSTRAINTS.get(element, "r") for element in results]
    constraints += [str(i) if i < tied else _CONSTRAINTS.get(v.element, "r") for i, v in enumerate(values)]
    types = [_type(element) for element in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    handles = [value.handle for value in values]
    result = llvm.inline_asm(returned, handles, text, ",".join(constraints), has_side_effects=not pure)
    if len(types) == 1:
        return [Value(result, results[0])]
    return [Value(llvm.extractvalue(types[i], result, [i]), element) for i, element in enumerate(results)]


def compute(text: str, element: str, *operands: Value | int) -> Value:
    """Inline PTX with one result and no side effects."""
    return asm(text, operands, [element], pure=True)[0]


@contextmanager
def when(condition: Value | Literal[True]) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(condition.handle).then_block):
        yield
        scf.YieldOp([])


def choose(
    condition: Value,
    chosen: Callable[[], Sequence[Value] | None],
    other: Callable[[], Sequence[Value] | None],
    elements: Sequence[str],
) -> list[Value]:
    """Branches, and gives the values of the side that ran."""
    branch = scf.IfOp(condition.handle, [_type(each) for each in elements], **{_ELSE: True})
    for block, body in ((branch.then_block, chosen), (branch.else_block, other)):
        with ir.InsertionPoint(block):
            scf.YieldOp([value.handle for value in body() or ()])
    return [Value(handle, element) for handle, element in zip(branch.results, elements, strict=True)]


def either(condition: Value, chosen: Callable[[], None], other: Callable[[], None]) -> None:
    choose(condition, chosen, other, ())


_ELSE = "hasElse" if "hasElse" in scf.IfOp.__init__.__code__.co_varnames else "has_else"


State = Sequence[Any]
"""What a loop carries. Each item is a `Value`, None, or a list or named tuple of such items."""


def _flatten(state: Any) -> list[Value]:
    if isinstance(state, Value):
        return [state]
    return [value for item in state or () for value in _flatten(item)]


def _handles(state: State | None) -> list[Any]:
    return [value.handle for value in _flatten(state)]


def _like(handles: Iterable[Any], state: State) -> list[Any]:
    """A state with the structure and types of `state`, that holds these MLIR values."""
    remaining = iter(handles)

    def rebuild(item: Any) -> Any:
        if item is None:
            return None
        if isinstance(item, Value):
            return Value(next(remaining), item.element)
        parts = [rebuild(part) for part in item]
        return item._make(parts) if hasattr(item, "_make") else parts

    return [rebuild(item) for item in state]


def repeat(
    body: Callable[..., tuple[Value, State]],
    state: State,
    between: Callable[..., State] = lambda *state: state,
) -> list[Any]:
    """Runs `again, state = body(*state)` until `again` is false, and gives the last state.

    Before each further run, `between` changes the state.
    """
    types = [_type(value.element) for value in _flatten(state)]
    op = scf.WhileOp(types, _handles(state))
    with ir.InsertionPoint(block := op.before.blocks.append(*types)):
        again, carried = body(*_like(block.arguments, state))
        scf.ConditionOp(again.handle, _handles(carried))
    with ir.InsertionPoint(block := op.after.blocks.append(*types)):
        scf.YieldOp(_handles(between(*_like(block.arguments, state))))
    return _like(op.results, state)


def loop(
    start: Value | int, stop: Value, step: Value | int, body: Callable[..., State | None], state: State = ()
) -> list[Any]:
    """Runs `state = body(i, *state)` over a range, without unrolling, and gives the last state."""
    bounds = [as_value(bound).to(stop.element).handle for bound in (start, stop, step)]
    op = scf.ForOp(*bounds, _handles(state))
    op.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with ir.InsertionPoint(op.body):
        carried = body(Value(op.induction_variable, stop.element), *_like(op.inner_iter_args, state))
        scf.YieldOp(_handles(carried))
    return _like(op.results, state)


def shared_memory() -> Value:
    """The address of the CTA's dynamic shared memory."""
    return Value(cute.arch.get_dyn_smem(cutlass.Int8, 1024).toint().ir_value(), "i32")


class ParameterBlock:
    """A kernel's one parameter: `size` bytes in constant memory."""

    def __init__(self, pointer: Any, size: int) -> None:
        self._pointer = pointer
        self._size = size

    def word(self, index: Value | int) -> Value:
        words = _type("i64")
        offset = as_value(index).to("i64").handle
        dynamic = -(1 << 31)  # MLIR's mark for an index that is an operand
        flags = llvm.GEPNoWrapFlags.none
        address = llvm.getelementptr(self._pointer.type, self._pointer, [offset], [dynamic], words, flags)
        return Value(llvm.load(words, address), "i64")

    def address(self, offset: int) -> Value:
        return Value(llvm.ptrtoint(_type("i64"), self._pointer), "i64") + offset

    def __extract_mlir_values__(self) -> list[Any]:
        return [self._pointer]

    def __new_from_mlir_values__(self, values: list[Any]) -> ParameterBlock:
        return ParameterBlock(values[0], self._size)

    def __extract_mlir_attributes__(self) -> list[Any]:
        by_value = f"llvm.byval = !llvm.array<{self._size} x i8>, llvm.align = 64 : i64"
        return [ir.Attribute.parse(f"{{{by_value}, cute_nvgpu.grid_constant}}")]


class KernelBody(Protocol):
    @property
    def name(self) -> str:
        """What profilers call the kernel."""
        ...

    @property
    def ctas_per_sm(self) -> int:
        """How many CTAs an SM's registers must hold, as in `__launch_bounds__`."""
        ...

    def __call__(self, block: ParameterBlock) -> None: ...


def build_cubin(body: KernelBody, parameter_bytes: int, threads: int, gpu: Target, folder: Path) -> bytes:
    """Traces `body` as a kernel and compiles it. `folder` receives the PTX and the cubin."""

    @cute.kernel(preprocess=False)
    def fgc(block: ParameterBlock) -> None:
        _TARGET.set(gpu)
        body(block)

    fgc.set_name_prefix(body.name, remove_cutlass_symbol=True, keep_mangled_name=False)

    # CuTeDSL compiles a kernel only when a host function launches it. This one never runs.
    @cute.jit(preprocess=False)
    def host() -> None:
        block = ParameterBlock(llvm.mlir_zero(llvm.PointerType.get()), parameter_bytes)
        bounds = {"block": [threads, 1, 1], "min_blocks_per_mp": body.ctas_per_sm}
        # With no carveout given, it would ask a GPU for one.
        fgc(block).launch(grid=[1, 1, 1], **bounds, smem=0, preferred_smem_carveout=0)

    options = (cute.GPUArch(gpu.machine), cute.KeepCUBIN(True), cute.KeepPTX(True), DumpDir(str(folder)))
    cute.compile[options](host)
    (cubin,) = folder.glob("*.cubin")  # CuTeDSL's own path to it is wrong for sm_110, which it calls sm_101
    return cubin.read_bytes()

"""What a row kernel's printed code adds to the vocabulary: accesses whose indices it can take apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core import scalar
from ..core.dsl import Value, compute, constant
from ..core.graph import KernelGraph, Node, Steps
from ..core.parameters import Tensor
from .indices import Axis, Digit, steps_of


@dataclass(frozen=True, eq=False)
class Access:
    """`count` elements that follow each other along the last axis, from `index` on.

    Vectors may lie along the axis `contiguous`. From its position in `limits` on, an axis is read as zero,
    and is not written.
    """

    tensor: Tensor
    index: Sequence[Axis]
    count: int
    contiguous: int | None
    limits: Mapping[int, Value | int] = field(default_factory=dict)

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.index for digit in axis]

    @property
    def pitch(self) -> Value | None:
        """The bytes from each position along the loop to the next, if they are the same throughout."""
        tensor, pitch = self.tensor, constant(0, "i64")
        for axis, digits in enumerate(self.index):
            for digit in (each for each in digits if loop_of(steps_of([each]))):
                if not digit.is_coordinate or axis in self.limits or tensor.packed:
                    return None
                pitch += tensor.strides[axis] * digit.weight * tensor.element_bytes
        return pitch

    @property
    def computed(self) -> tuple[Node, ...]:
        return tuple(digit.source for digit in self.digits if isinstance(digit.source, Node))


@dataclass(eq=False)
class Read(Node):
    """One of the elements of an access."""

    access: Access
    number: int


@dataclass(eq=False)
class Offset(Node):
    """The position along an axis."""

    axis: Axis


@dataclass(eq=False)
class Write:
    """It happens at each position along `loop`, or with none, once for a row."""

    access: Access
    values: tuple[Node, ...]
    loop: str | None

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.values + self.access.computed


def loop_of(steps: Steps) -> str | None:
    return next((name for name in steps if name != "m"), None)


def _rounded(name: str, integers: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def apply(a: Value, b: Value) -> Value:
        return compute(f"{name}.rn.f32 $0, $1, $2;", "f32", a, b) if a.element == "f32" else integers(a, b)

    return apply


_UNFUSED: dict[Callable[..., Value], Callable[..., Value]] = {
    scalar.add: _rounded("add", scalar.add),
    scalar.sub: _rounded("sub", scalar.sub),
}


def unfused(function: Callable[..., Value]) -> Callable[..., Value]:
    """The same function, which ptxas cannot contract into an FMA on one of the kernel's paths alone."""
    return _UNFUSED.get(function, function)


@dataclass
class RowGraph(KernelGraph):
    """`tables` and `counters` are the workspace of the reductions that may go in segments."""

    writes: list[Write] = field(default_factory=list)
    tables: dict[Node, Tensor] = field(default_factory=dict)
    counters: dict[str, Tensor] = field(default_factory=dict)  # for each loop

    def __call__(self, function: Callable[..., Value], *arguments: Any) -> Node:
        return super().__call__(unfused(function), *arguments)

    def offset(self, axis: Axis) -> Node:
        return self._add(Offset(steps_of(axis), (), axis))

    def read(
        self,
        tensor: Tensor,
        index: Sequence[Axis],
        contiguous: int | None,
        count: int = 1,
        limits: Mapping[int, Value | int] | None = None,
    ) -> list[Node]:
        access = Access(tensor, index, count, contiguous, limits or {})
        return [self._add(Read(steps_of(access.digits), access.computed, access, i)) for i in range(count)]

    def write(
        self,
        tensor: Tensor,
        index: Sequence[Axis],
        values: Sequence[Node],
        contiguous: int | None,
        loop: str | None = None,
        limits: Mapping[int, Value | int] | None = None,
    ) -> None:
        access = Access(tensor, index, len(values), contiguous, limits or {})
        self.writes.append(Write(access, tuple(values), loop))

"""Prints a kernel's body as a function in the vocabulary of `fgc.backends.cutedsl.program`."""

import math
import re
from collections.abc import Iterator, Mapping

from xdsl.ir import Operation, SSAValue

from ..dialects import epi, factors, tile
from ..dialects.dims import Dim
from ..dialects.factors import ONE, Axis, Factor, Index
from ..dialects.types import Element, ScalarType, type_of
from .tiling import group_of
from .views import TensorView

_RESERVED = {"abs", "and", "max", "min", "not", "or", "pow", "round"}
"""Ops whose functions in `scalar` end with an underscore."""
_APPROXIMATE = {
    "div",
    "recip",
    "sqrt",
    "rsqrt",
    "exp",
    "exp2",
    "log",
    "log2",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
}


def _identifier(text: str | None, number: int) -> str:
    """A name that is safe whatever the user called the value."""
    return f"{re.sub(r'[^A-Za-z0-9_]|^[^A-Za-z]+', '', text or '')[:24] or 'v'}_{number}"


class BodyPrinter:
    """Collects `lines`, and the `sizes` and `buffers` that they use. `tile` is a GEMM's tile of points."""

    def __init__(self, kernel: tile.KernelOp, fast_math: bool, tile_shape: Mapping[str, int]) -> None:
        self.kernel, self.fast_math, self.tile = kernel, fast_math, tile_shape
        self.coordinates = kernel.coordinates
        self.lines: list[str] = []
        self.sizes: dict[str, str] = {}
        self.buffers: dict[SSAValue, str] = {}
        self._names: dict[SSAValue | tuple[SSAValue, Element], str] = {}
        self._count = 0

    def fresh(self, hint: str | None) -> str:
        self._count += 1
        return _identifier(hint, self._count)

    def define(self, value: SSAValue, text: str) -> None:
        self._names[value] = self.fresh(value.name_hint)
        self.lines.append(f"{self._names[value]} = {text}")

    def _buffer(self, value: SSAValue) -> str:
        if value not in self.buffers:
            self.buffers[value] = self.fresh(value.name_hint)
        return self.buffers[value]

    def _value(self, value: SSAValue, element: Element | None = None) -> str:
        if value not in self._names:
            self.define(value, f"t.scalar({self._buffer(value)})")
        if element in (None, type_of(value).element):
            return self._names[value]
        if (value, element) not in self._names:
            self._names[value, element] = name = self.fresh(value.name_hint)
            self.lines.append(f'{name} = t(cast, {self._names[value]}, "{element}")')
        return self._names[value, element]

    def dim(self, dim: Dim) -> str:
        coefficient, atoms = dim.factored()
        terms = [] if coefficient.numerator == 1 and atoms else [str(coefficient.numerator)]
        for atom in atoms:
            if isinstance(atom, str):
                terms.append(self.sizes.setdefault(atom, _identifier(atom, len(self.sizes)) + "_size"))
            else:
                terms.append(f"(({self.dim(atom[0])} + {atom[1] - 1}) // {atom[1]})")
        text = " * ".join(terms) + (f" // {coefficient.denominator}" if coefficient.denominator > 1 else "")
        return text if len(terms) == 1 and coefficient.denominator == 1 else f"({text})"

    def _digit(self, factor: Factor) -> str:
        source = str(factor.source)
        if isinstance(factor.source, int) or source.startswith("%"):
            return source.replace("%", "i")
        text = f"at[{source!r}]"
        if factor.step != ONE:
            text += f" // {self.dim(factor.step)}"
        # The slowest digit runs past its size at a ragged edge, which TMA then clips.
        slowest = factor.span == self.coordinates.get(source)
        return text if slowest else f"{text} % {self.dim(factor.size)}"

    def position(self, axis: Axis, wide: bool = True) -> str:
        terms = []
        for factor, weight in factors.weighted(axis):
            digit = self._digit(factor)
            if weight != ONE and digit != "0":
                needs_room = wide and self.tile and not isinstance(factor.source, int)
                digit = f"{f'wide({digit})' if needs_room else digit} * {self.dim(weight)}"
            terms += [digit] * (digit != "0")
        return " + ".join(terms) or "0"

    def _locate(self, op: tile.AccessOp, offset: int = 0) -> str:
        axes = [self.position(axis) for axis in op.index]
        if offset:
            axes[-1] += f" + {offset}"
        parameters = ", ".join(["at", *(f"i{i}" for i in range(len(op.computed)))])
        return f"lambda {parameters}: [{', '.join(axes)}]"

    def _steps(self, index: Index) -> dict[str, int]:
        steps: dict[str, int] = {}
        for factor in factors.flat(index):
            name = str(factor.source)
            if name in ("tm", "tn"):
                steps[name[1]] = math.gcd(steps.get(name[1], 0), self.tile[name[1]])
            elif name in self.coordinates and not (self.tile and name == "b"):
                steps[name] = math.gcd(steps.get(name, 0), factor.step.literal or 1)
        return steps

    def transfer(self, op: tile.AccessOp, view: TensorView, number: int) -> None:
        element = type_of(op.tensor).element
        axes = [self.position(axis, wide=False) for axis in view.coordinates]
        if element is Element.f4E2M1FN:
            axes[0] = f"({axes[0]}) // 2"
        head = f'views[{number}], "{element}", lambda at: [{", ".join(axes)}]'
        if isinstance(op, tile.StoreOp):
            self.lines.append(f"t.store_tile({head}, [{', '.join(map(self._value, op.values))}])")
            return
        self._names |= {value: self.fresh(value.name_hint) for value in op.results}
        names = ", ".join(self._names[value] for value in op.results)
        self.lines.append(f"[{names}] = t.load_tile({head}, {len(op.results)})")

    def op(self, op: Operation) -> None:
        match op:
            case epi.ConstantOp():
                number = op.attr("value")
                text = repr(number) if math.isfinite(number) else f'float("{number}")'
                self.define(op.result, f't.constant({text}, "{type_of(op.result).element}")')
            case epi.PointwiseOp():
                self.define(op.result, f"t({', '.join(self._pointwise(op))})")
            case tile.PickOp():
                self.define(op.result, f"t(scalar.pick, {', '.join(map(self._value, op.operands))})")
            case tile.SizeOp():
                self.define(op.result, f"t.position(lambda at: {self.dim(Dim.of(op.attr('value')))}, {{}})")
            case tile.IndexOp():
                self.define(
                    op.result, f"t.position(lambda at: {self.position(op.index[0])}, {self._steps(op.index)})"
                )
            case tile.LoadOp():
                self._load(op)
            case tile.StoreOp():
                values = f"[{', '.join(map(self._value, op.values))}]"
                arguments = [self._buffer(op.tensor), self._locate(op), str(self._steps(op.per)), values]
                self.lines.append(f"t.store({', '.join([*arguments, *map(self._value, op.computed)])})")
            case _:
                assert isinstance(op, tile.ReduceOp)
                head = f'{self._value(op.operands[0])}, "{op.attr("kind")}", "{type_of(op.result).element}"'
                self.define(op.result, f"t.reduce({head}, {self._geometry(op)})")

    def _pointwise(self, op: epi.PointwiseOp) -> Iterator[str]:
        name = op.mnemonic
        if self.fast_math and name in _APPROXIMATE:
            name = f"fast_{name}"
        elif name == "mul" and not self.tile:
            name = "unfused_mul"
        yield "cast" if name == "cast" else f"scalar.{name}{'_' * (name in _RESERVED)}"
        for i, operand in enumerate(op.operands):
            as_it_is = name == "cast" or (name == "select" and i == 0)
            yield self._value(operand, None if as_it_is else op.compute_element)
        yield from (f'"{op.attr(key)}"' for key in op.attrs if op.attr(key) is not None)

    def _load(self, op: tile.LoadOp) -> None:
        limits = [
            f"{i}: {self.dim(axis[0].size)}"
            for i, axis in enumerate(op.index)
            if any(str(factor.source).startswith("%") for factor in axis)
        ]
        rest = [str(self._steps(op.index)), *map(self._value, op.computed)]
        rest += [f"limits={{{', '.join(limits)}}}"] * bool(limits) + ["staged=True"] * (
            op.attr("via") == "shared"
        )
        for offset, value in enumerate(op.results):
            if value.uses:
                self.define(
                    value, f"t.load({', '.join([self._buffer(op.tensor), self._locate(op, offset), *rest])})"
                )

    def _geometry(self, op: tile.ReduceOp) -> str:
        if not self.tile:
            return f"over={ {op.attr('over'): 1} }, steps={ {'m': 1} }"
        group, over, steps, masked = group_of(op), {}, {}, []
        for i, name in enumerate(tile.AXES):
            extent = self.kernel.domain[name]
            if group.reduces(i):
                over[name] = group.step[i].literal or 1
            if not group.fills_tile(i, extent):
                steps[name] = group.size[i].literal or 1
            elif group.reduces(i) and group.size[i] == extent:
                masked.append(name)
        text = f"over={over}, steps={steps}" + (f", masked={tuple(masked)}" if masked else "")
        return text + ", cluster=True" * (op.attr("level") == "cluster")

    def source(self, imports: str, views: int, kernel: str) -> str:
        """The whole file. `kernel` is the call that makes it, with `{}` where its first arguments go."""
        extents = ", ".join(f"{name!r}: {self.dim(extent)}" for name, extent in self.kernel.domain.items())
        head = [
            f"[{', '.join(self.sizes.values())}] = t.parameters.sizes",
            *[f"[{', '.join(self.buffers.values())}] = t.parameters.buffers"] * bool(self.buffers),
            *["views = t.parameters.views"] * bool(views),
            f"t.domain({{{extents}}})",
        ]
        held = tuple(
            (
                str(type_of(value).element),
                0 if isinstance(value.type, ScalarType) else len(type_of(value).shape),
            )
            for value in self.buffers
        )
        signature = f"Signature(views={views}, sizes={len(self.sizes)}, buffers={held})"
        body = "".join(f"    {line}\n" for line in head + self.lines)
        made = kernel.replace("{}", f"\n    program,\n    {signature},")
        return f"{_IMPORTS}{imports}\n\n\ndef program(t):\n{body}\n\nkernel = {made}\n"


_IMPORTS = """\
from fgc.backends.cutedsl import scalar
from fgc.backends.cutedsl.dsl import wide
from fgc.backends.cutedsl.formats import cast
from fgc.backends.cutedsl.parameters import Signature
"""

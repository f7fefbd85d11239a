"""Prints a kernel's body as a function in the vocabulary of `fgc.backends.cutedsl.core.graph`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ....backends.plan import PRELUDE
from ....dialects import epi, evt, tile
from ....dialects.core.dims import Dim
from ....dialects.core.factors import Factor
from ....dialects.core.ops import function_of
from ....dialects.core.types import Element, ScalarType, type_of
from ....dialects.tile.sweeps import Sweeps
from ...schedule.staging import row_run
from ...schedule.tiling import group_of
from ...schedule.views import TensorView, is_clipped, merged, transposed_view
from ..index_text import IndexText
from ..launching import Segment, Strided

_LONGEST_NAME = 64


def _number(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class BodyPrinter(IndexText):
    divide, widen, narrow = "//", "wide", "narrow"

    def __init__(self, kernel: tile.KernelOp, fast_math: bool, tile_shape: Mapping[str, int]) -> None:
        super().__init__(kernel, fast_math, tile_shape)
        self.lines: list[str] = []
        self._sweeps = Sweeps(kernel) if isinstance(kernel, tile.GemmOp) else None
        self._names: dict[SSAValue | tuple[SSAValue, Element], str] = {}

    def coordinate(self, name: str) -> str:
        return f"at[{name!r}]"

    def define(self, value: SSAValue, text: str) -> None:
        self._names[value] = self.fresh(value.name_hint)
        self.lines.append(f"{self._names[value]} = {text}")

    def define_all(self, values: Sequence[SSAValue], text: str) -> None:
        """For a call that gives a list."""
        self._names |= {value: self.fresh(value.name_hint) for value in values}
        self.lines.append(f"[{', '.join(self._names[value] for value in values)}] = {text}")

    def value(self, value: SSAValue, element: Element | None = None) -> str:
        if value not in self._names:
            self.define(value, f"t.scalar({self.buffer(value)})")
        if element in (None, type_of(value).element):
            return self._names[value]
        if (value, element) not in self._names:
            self._names[value, element] = name = self.fresh(value.name_hint)
            self.lines.append(f'{name} = t(cast, {self._names[value]}, "{element}")')
        return self._names[value, element]

    def _sweep(self, op: Operation) -> str:
        """The last argument of a call that stores, reduces or reads a tile. The default is sweep 0."""
        number = self._sweeps.of(op) if self._sweeps else 0
        return f", sweep={number}" if number else ""

    def _locate(self, op: tile.AccessOp, offset: int = 0) -> str:
        axes = [self.position(axis) for axis in op.index]
        if isinstance(op, tile.LoadOp):
            starts = zip(axes, op.origin, strict=True)
            axes = [at if start.literal == 0 else f"wide({at}) + {self.dim(start)}" for at, start in starts]
        if offset:
            axes[-1] += f" + {offset}"
        parameters = ", ".join(["at", *(f"i{i}" for i in range(len(op.computed)))])
        return f"lambda {parameters}: [{', '.join(axes)}]"

    def _ends(self, ends: SSAValue) -> str:
        return f"{self.buffer(ends)}, {self.dim(type_of(ends).shape[0])}"

    def groups(self, op: tile.MatmulOp) -> None:
        assert op.ends is not None
        self.coordinates |= op.outer
        self.lines.append(f"t.groups({self._ends(op.ends)})")

    def view(self, view: int | Strided) -> str:
        if isinstance(view, int):
            return f"views[{view}]"
        runs = (
            ", ".join(f"({each.axis}, {self.dim(each.step)}, {self.dim(each.size)})" for each in merged(run))
            for run in view.view.dims
        )
        origin = ", ".join(map(self.dim, view.view.origin))
        arguments = [self.buffer(view.tensor), *(f"[{each}]" for each in (origin, *runs))]
        return f"t.view({', '.join(arguments)}{', as_bytes=True' * view.as_bytes})"

    def addend(self, op: tile.AddendOp, a: Segment, segments_of_b: Sequence[Segment]) -> None:
        self.operand(op, 0, a)
        for segment in segments_of_b:
            self.operand(op, 1, segment)
        arguments = [self.dim(op.extents[2]), _number(op.attr("factor"))]
        if op.scale:
            read = "scalar()" if isinstance(op.scale.type, ScalarType) else "read([], True)"
            arguments.append(f"lambda: {self.buffer(op.scale)}.{read}")
        self.lines.append(f"t.addend({', '.join(arguments)})")

    def operand(self, op: tile.TermOp, side: int, segment: Segment) -> None:
        name = "ab"[side]
        at = ", ".join(["at['k']", *(self.position(axis, wide=False) for axis in segment.start)])
        self.lines.append(
            f"t.operand({name!r}, {self.view(segment.view)}, lambda at: [{at}], {segment.step})"
        )
        if positions := op.positions(side):
            self.lines.append(f"t.gather({name!r}, {op.gathered[side]!r}, {self.buffer(positions)})")
        if op.scales:
            index, extents = op.scale_index(side)
            self.coordinates |= extents
            block, depth = op.attr(f"block_{name}")[:: -1 if side else 1]
            at = ", ".join(map(self.position, index))
            text = f"{self.buffer(op.scales[side])}, lambda at: [{at}], {block}, {depth}"
            if side:
                columns, first = self.dim(op.extents[1]), self.position(segment.column, wide=False)
                text += f", {columns}, lambda at: {first}, {segment.step}, aligned={not segment.stacked}"
            self.lines.append(f"t.scale({name!r}, {text})")

    def _group(self, op: tile.GroupOp) -> str:
        ends, row = op.operands
        if self.is_own_group(op):
            return """t(cast, t.position(lambda at: at['g'], {}), "i32")"""
        return f"t(group_of, {self.value(row)}, {self._ends(ends)})"

    def transfer(
        self, op: tile.AccessOp, source: int | Strided, view: TensorView, pooled: bool = False
    ) -> None:
        element = type_of(op.tensor).element
        axes = [self.position(axis, wide=False) for axis in view.coordinates]
        if element.is_packed:
            axes[0] = f"({axes[0]}) // 2"
        head = f'{self.view(source)}, "{element}", lambda at: [{", ".join(axes)}]'
        if isinstance(op, tile.StoreOp):
            values, clipped = ", ".join(map(self.value, op.values)), ", clipped=True" * is_clipped(op)
            transposed = ", transposed=True" * (view == transposed_view(op)) + ", pooled=True" * pooled
            options = clipped + transposed + "".join(f", position={self.value(x)}" for x in op.computed)
            self.lines.append(f"t.store_tile({head}, [{values}]{self._sweep(op)}{options})")
            return
        wraps = ", wraps=True" * (isinstance(source, Strided) and source.wraps)
        self.define_all(op.results, f"t.load_tile({head}, {len(op.results)}{self._sweep(op)}{wraps})")

    def op(self, op: Operation) -> None:
        match op:
            case epi.ConstantOp():
                text = _number(op.attr("value"))
                self.define(op.result, f't.constant({text}, "{type_of(op.result).element}")')
            case epi.PointwiseOp():
                self.define(op.result, f"t({', '.join(self._pointwise(op))})")
            case tile.PickOp():
                self.define(op.result, f"t(scalar.pick, {', '.join(map(self.value, op.operands))})")
            case tile.GroupOp():
                self.define(op.result, self._group(op))
            case tile.SizeOp():
                self.define(op.result, f"t.position(lambda at: {self.dim(Dim.of(op.attr('value')))}, {{}})")
            case tile.IndexOp():
                self.define(
                    op.result, f"t.position(lambda at: {self.position(op.index[0])}, {self.steps(op.index)})"
                )
            case tile.LoadOp():
                self._load(op)
            case tile.StoreOp():
                values = f"[{', '.join(map(self.value, op.values))}]"
                arguments = [self.buffer(op.tensor), self._locate(op), str(self.steps(op.per)), values]
                arguments += [*map(self.value, op.computed), *self._limits(op)]
                self.lines.append(f"t.store({', '.join(arguments)}{self._sweep(op)})")
            case _:
                assert isinstance(op, tile.ReduceOp)
                head = f'{self.value(op.operands[0])}, "{op.attr("kind")}", "{type_of(op.result).element}"'
                self.define(op.result, f"t.reduce({head}, {self._geometry(op)})")

    def _pointwise(self, op: epi.PointwiseOp) -> Iterator[str]:
        name = self.function(op)
        yield "cast" if name == "cast" else f"scalar.{name}"
        yield from map(self.value, op.operands, evt.operand_elements(op))
        yield from (f'"{op.attr(key)}"' for key in op.attrs if op.attr(key))

    def _limits(self, op: tile.AccessOp) -> list[str]:
        """The argument that gives them, if there are any."""
        limits = ", ".join(f"{axis}: {size}" for axis, size in self.limits(op).items())
        return [f"limits={{{limits}}}"] * bool(limits)

    def _load(self, op: tile.LoadOp) -> None:
        rest = [str(self.steps(op.index)), *map(self.value, op.computed), *self._limits(op)]
        rest += self.load_options(op)
        for offset, value in enumerate(op.results):
            if value.uses:
                self.define(
                    value, f"t.load({', '.join([self.buffer(op.tensor), self._locate(op, offset), *rest])})"
                )

    def load_options(self, op: tile.LoadOp) -> list[str]:
        """The arguments that say how it goes through shared memory."""
        if op.attr("via") != "shared":
            return []
        if (run := row_run(op)) is None:
            return ["staged=True"]
        contiguous = op.index[-1][-1:] == (Factor.of("n", self.kernel.domain["n"]),)
        return [f"staged=True, run={self.dim(run)}, contiguous={contiguous}{self._sweep(op)}"]

    def _geometry(self, op: tile.ReduceOp) -> str:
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
        return f'{text}, level="{op.attr("level")}"{self._sweep(op)}'

    def symbol(self) -> str:
        """The kernel's name in a profile, such as `fgc_softmax_kernel1_rows`."""
        function = function_of(self.kernel)
        assert function is not None
        words = (name[:_LONGEST_NAME] for name in (function.sym_name, self.kernel.sym_name))
        return re.sub(r"\W", "_", "_".join(["fgc", *words, self.kernel.mnemonic]), flags=re.ASCII)

    def source(self, views: int, kernel: str, arguments: Mapping[str, object]) -> str:
        """The whole file, which ends by making an instance of the class `kernel`."""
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
        signature = f"ParameterLayout(views={views}, sizes={len(self.sizes)}, buffers={held})"
        body = "".join(f"    {line}\n" for line in head + self.lines)
        given = ["program", signature, f"name={self.symbol()!r}"]
        given += (f"{name}={value!r}" for name, value in arguments.items())
        made = "".join(f"    {each},\n" for each in given)
        return f"{PRELUDE}\n\n\ndef program(t):\n{body}\n\nkernel = {kernel}(\n{made})\n"

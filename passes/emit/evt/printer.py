"""Prints a kernel's nodes as C++ `using` lines, and in the same walk the arguments that they read."""

import struct
from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ....dialects import epi, evt, tile
from ....dialects.core import factors
from ....dialects.core.diagnostics import error
from ....dialects.core.dims import Dim
from ....dialects.core.types import Element, ScalarType, type_of
from ...schedule.views import TensorView, tile_view
from ..index_text import IndexText
from .limits import OTHER_BACKEND

COMBINE = {"sum": "ops::add", "prod": "ops::mul", "max": "ops::max_", "min": "ops::min_"}
_BLOCK_NUMBERS = {"sm": "m", "sj": "n", "sk": "k"}
"""The members of a `Point` that hold the numbers of a scale's block."""


def _bits(number: float, element: Element) -> int:
    if element is Element.f32:
        return int.from_bytes(struct.pack("<f", number), "little")
    return int(number) % (1 << element.bits)


class NodePrinter(IndexText):
    """`nodes` gives the names of each op's nodes."""

    divide, widen, size_prefix = "/", "i64", "a."
    narrow = "uint32_t"

    def __init__(self, kernel: tile.KernelOp, fast_math: bool, tile_shape: Mapping[str, int]) -> None:
        super().__init__(kernel, fast_math, tile_shape)
        self.lines: list[str] = []
        self.views: list[str] = []
        self.names: dict[SSAValue, str] = {}
        self.nodes: dict[Operation, list[str]] = {}
        self.count = 0
        self._ends: dict[SSAValue, str] = {}

    def coordinate(self, name: str) -> str:
        return f"at.{_BLOCK_NUMBERS.get(name, name) if self.tile or name == 'm' else 'n'}"

    def where(self, axes: Sequence[str], computed: int = 0, valid: str = "") -> str:
        """Declares a function that gives an index, and returns its name."""
        name = self.fresh("where")
        parameters = f"Arguments const& a, {'Point' if self.tile else 'RowPoint'} at"
        parameters += "".join(f", i64 i{i}" for i in range(computed))
        index = f"{{{{{', '.join(axes)}}}{f', {valid}' * bool(valid)}}}"
        self.lines.append(
            f"struct {name} {{ FGC_FN Index<{len(axes)}> of({parameters}) {{ return {index}; }} }};"
        )
        return name

    def view(self, number: int, tensor: SSAValue) -> str:
        if number == len(self.views):
            self.views.append(self.fresh(tensor.name_hint))
        return f"&Arguments::{self.views[number]}"

    def ends(self, ends: SSAValue) -> str:
        """Declares a vector of group ends, once, and returns its name."""
        if ends not in self._ends:
            count = self.where([self.dim(type_of(ends).shape[0])])
            self._ends[ends] = name = self.fresh("ends")
            self.lines.append(f"using {name} = Ends<&Arguments::{self.buffer(ends)}, {count}>;")
        return self._ends[ends]

    def node(self, op: Operation, value: SSAValue | None, kind: str, inputs: Iterable[SSAValue] = ()) -> None:
        name = self.fresh("store" if value is None else value.name_hint)
        edges = "".join(f", {self.names[each]}" for each in inputs)
        self.lines.append(f"using {name} = Node<{self.count}, {kind}{edges}>;")
        self.count += 1
        self.nodes.setdefault(op, []).append(name)
        if value is not None:
            self.names[value] = name

    def transfer(self, op: tile.AccessOp, number: int, view: TensorView) -> None:
        member, element = self.view(number, op.tensor), type_of(op.tensor).element
        if isinstance(op, evt.OutputOp):
            self.node(op, None, "Output", op.values)
            return
        where = self.where([self.position(axis, wide=False) for axis in view.coordinates])
        width = self.tile["n"]
        spans = (span for span in range(width, 0, -16) if width % span == 0)
        span = next(span for span in spans if tile_view(op, span, self.kernel.facts, "any") == view)
        head = f"{element}, {member}, {where}, {span}"
        if isinstance(op, tile.StoreOp):
            self.node(op, None, f"StoreTile<{head}>", op.values)
        load = "LoadTable" if evt.reads_table(op) else "LoadTile"
        rows = "" if tile_view(op, span, self.kernel.facts) == view else ", 1"
        for i, value in enumerate(op.results):
            kind = f"Interleaved<{element}>" if i else f"{load}<{head}, {len(op.results)}{rows}>"
            self.node(op, value, kind)

    def op(self, op: Operation) -> None:
        if isinstance(op, tile.AccessOp):
            self._access(op)
            return
        (result,) = op.results
        element, inputs = type_of(result).element, op.operands
        match op:
            case epi.ConstantOp():
                kind = f"Constant<{element}, {_bits(op.attr('value'), element):#x} /* {op.attr('value')} */>"
            case evt.ScalarOp():
                kind, inputs = f"Scalar<{element}, &Arguments::{self.buffer(op.operands[0])}>", ()
            case tile.SizeOp():
                kind = f"Position<{self.where([self.dim(Dim.of(op.attr('value')))])}>"
            case tile.IndexOp():
                kind = f"Position<{self.where([self.position(op.index[0])])}>"
            case tile.GroupOp():
                kind, inputs = self._group(op)
            case _:
                kind = f"Compute<{element}, ops::{self._function(op)}>"
        self.node(op, result, kind, inputs)

    def _group(self, op: tile.GroupOp) -> tuple[str, Sequence[SSAValue]]:
        """A tile of a GEMM that is grouped by the same ends knows its group already."""
        ends, row = op.operands
        index = row.owner.index if isinstance(row.owner, tile.IndexOp) else None
        if self.is_own_group(op):
            return "OwnGroup", ()
        runs = "1, 1" if index is None else self._runs(index)
        return f"GroupOf<{self.ends(ends)}, {runs}>", [row]

    def _runs(self, index: factors.Index) -> str:
        """The rows and the columns that share what an index picks, or 0 for all."""
        steps = self.steps(index)
        return f"{steps.get('m', 0)}, {steps.get('n', 0)}"

    def _function(self, op: Operation) -> str:
        if not isinstance(op, epi.PointwiseOp) or op.mnemonic == "select":
            return "choose"
        match op.mnemonic:
            case "cmp":
                return op.attr("pred")
            case "cast" if op.attr("round"):
                return f"cast<{op.attr('to')}, Round::{op.attr('round')}>"
            case "cast" | "bitcast":
                return f"{op.mnemonic}<{op.attr('to')}>"
            case name:
                return "xor_" if name == "xor" else self.function(op)

    def _access(self, op: tile.AccessOp) -> None:
        axes = [self.position(axis) for axis in op.index]
        head = f"{type_of(op.tensor).element}, &Arguments::{self.buffer(op.tensor)}"
        runs = self._runs(op.per if isinstance(op, tile.StoreOp) else op.index)
        valid = " && ".join(f"{axes[i]} >= 0 && {axes[i]} < {size}" for i, size in self.limits(op).items())
        if not isinstance(op, tile.LoadOp):
            if valid and self.tile:
                raise error(op, f"the evt backend has guarded stores only in row kernels; {OTHER_BACKEND}")
            kind = f"Store<{head}, {self.where(axes, len(op.computed), valid)}, {runs}, {len(op.values)}>"
            self.node(op, None, kind, op.operands[1:])
            return
        for offset, value in enumerate(op.results):
            if value.uses:
                shifted = [*axes[:-1], f"{axes[-1]} + {offset}"] if offset else axes
                self.node(
                    op,
                    value,
                    f"Load<{head}, {self.where(shifted, len(op.computed), valid)}, {runs}>",
                    op.computed,
                )

    def source(self, number: int, header: str, members: Sequence[str], start: str) -> str:
        """The kernel's part of the file. `Arguments` is laid out as the parameter block is."""
        ranks = {
            value: len(type_of(value).shape)
            for value in self.buffers
            if not isinstance(value.type, ScalarType)
        }
        tensors = (
            f"Tensor<{ranks[v]}> {name};" if v in ranks else f"uint64_t {name};"
            for v, name in self.buffers.items()
        )
        fields = [
            *(f"View {name};" for name in self.views),
            *(f"i64 {name};" for name in self.sizes.values()),
        ]
        arguments = "".join(f"  {line}\n" for line in (*fields, *tensors, "i64 swizzle;", *members))
        body = "\n".join(self.lines)
        return f"""\
#include <fgc/{header}.hpp>

namespace fgc::kernel{number} {{

struct Arguments {{
{arguments}}};

{body}

}}  // namespace fgc::kernel{number}

extern "C" char const* fgc_start_{number}(void const* parameter, int64_t ctas, int sms, void* stream) {{
  using namespace fgc::kernel{number};
  Arguments const& a = *static_cast<Arguments const*>(parameter);
  return Kernel::start(a, {start}, cudaStream_t(stream));
}}
"""

"""What the printers share: safe names, and sizes and indices as expressions."""

import math
import re
from collections.abc import Mapping
from typing import ClassVar

from xdsl.ir import SSAValue

from ...dialects import epi, evt, tile
from ...dialects.core import factors
from ...dialects.core.diagnostics import error
from ...dialects.core.dims import Dim, Sum
from ...dialects.core.factors import ONE, Axis, Computed, Factor, Index, TileNumber
from ..simplify.forms import cheaper_form

_TILE_NUMBERS: dict[object, str] = {TileNumber("m"): "tm", TileNumber("n"): "tn"}
"""What device code calls them."""
_DECOMPOSED = ("relu", "silu", "gelu", "clamp")
_RESERVED = ("abs", "and", "max", "min", "not", "or", "pow", "round")
_APPROXIMATE = "div recip sqrt rsqrt exp exp2 log log2 sin cos tanh sigmoid".split()  # noqa: SIM905


def _identifier(text: str | None, number: int) -> str:
    """A name that is safe whatever the user called the value."""
    return f"{re.sub(r'[^A-Za-z0-9_]|^[^A-Za-z]+', '', text or '')[:24] or 'v'}_{number}"


class IndexText:
    """Collects the `sizes` and `buffers` that a kernel's text uses. `tile` is a GEMM's tile of points."""

    divide: ClassVar[str]
    widen: ClassVar[str]
    """The function that makes a 32-bit coordinate 64 bits wide."""
    narrow: ClassVar[str]
    """The function that makes a 64-bit size 32 bits wide."""
    size_prefix: ClassVar[str] = ""

    def __init__(self, kernel: tile.KernelOp, fast_math: bool, tile_shape: Mapping[str, int]) -> None:
        self.kernel, self.fast_math, self.tile = kernel, fast_math, tile_shape
        self.coordinates, self.grouped_rows = dict(kernel.coordinates), kernel.grouped_rows
        self.sizes: dict[str, str] = {}
        self.buffers: dict[SSAValue, str] = {}
        self._count = 0

    def coordinate(self, name: str) -> str:
        raise NotImplementedError

    def fresh(self, hint: str | None) -> str:
        self._count += 1
        return _identifier(hint, self._count)

    def buffer(self, value: SSAValue) -> str:
        if value not in self.buffers:
            self.buffers[value] = self.fresh(value.name_hint)
        return self.buffers[value]

    def function(self, op: epi.PointwiseOp) -> str:
        """The name of a pointwise op's function. Both backends have all but the cheaper forms."""
        name = op.mnemonic
        if name in _DECOMPOSED or (name == "shr" and op.attr("logical")):
            raise error(op, f"{op.name} cannot be printed; write it with primitive ops, as decompose does")
        if self.fast_math and name in _APPROXIMATE:
            return f"fast_{name}"
        if not isinstance(self.kernel, evt.GemmOp | evt.RowsOp) and (form := cheaper_form(op)):
            return form
        return "unfused_mul" if name == "mul" and not self.tile else name + "_" * (name in _RESERVED)

    def dim(self, dim: Dim) -> str:
        coefficient, atoms = dim.factored()
        terms = [] if coefficient.numerator == 1 and atoms else [str(coefficient.numerator)]
        for atom in atoms:
            if isinstance(atom, str):
                name = self.sizes.setdefault(atom, _identifier(atom, len(self.sizes)) + "_size")
                terms.append(self.size_prefix + name)
            elif isinstance(atom, Sum):
                terms.append(f"({atom.spelled(self.dim)})")
            else:
                terms.append(f"(({self.dim(atom[0])} + {atom[1] - 1}) {self.divide} {atom[1]})")
        text = " * ".join(terms) + f" {self.divide} {coefficient.denominator}" * (coefficient.denominator > 1)
        return text if len(terms) == 1 and coefficient.denominator == 1 else f"({text})"

    def _digit(self, factor: Factor) -> str:
        match source := factor.source:
            case int():
                return str(source)
            case Computed():
                return f"i{source.number}"
            case _:
                text = self.coordinate(_TILE_NUMBERS.get(source) or str(source))
        if factor.step != ONE:
            text += f" {self.divide} {self._divisor(factor, factor.step)}"
        # The slowest digit runs past its size at a ragged edge, which TMA then clips.
        return text if self.is_slowest(factor) else f"{text} % {self._divisor(factor, factor.size)}"

    def is_slowest(self, factor: Factor) -> bool:
        return factor.span == self.coordinates.get(factor.source)

    def _divisor(self, factor: Factor, size: Dim) -> str:
        """A GEMM's rows count with 32 bits, and dividing by 64 would take a subroutine."""
        narrows = self.tile and factor.source == "m" and size.literal is None
        return f"{self.narrow}({self.dim(size)})" if narrows else self.dim(size)

    def position(self, axis: Axis, wide: bool = True) -> str:
        terms = []
        for factor, weight in factors.weighted(axis):
            digit = self._digit(factor)
            if weight != ONE and digit != "0":
                needs_room = wide and self.tile and not isinstance(factor.source, int)
                digit = f"{f'{self.widen}({digit})' if needs_room else digit} * {self.dim(weight)}"
            terms += [digit] * (digit != "0")
        return " + ".join(terms) or "0"

    def is_own_group(self, op: tile.GroupOp) -> bool:
        """Whether the op asks for a point's own row, in a GEMM that the same ends group."""
        ends, row = op.operands
        own_row = (factors.axis(Factor.of("m", self.kernel.domain["m"])),)
        same = self.grouped_rows and self.kernel.all(tile.MatmulOp)[0].ends is ends
        return same and isinstance(row.owner, tile.IndexOp) and row.owner.index == own_row

    def limits(self, op: tile.AccessOp) -> dict[int, str]:
        """The size of each axis whose index is computed, and may be out of range."""
        if isinstance(op, tile.StoreOp) and not op.attr("guarded"):
            return {}
        computed = (i for i, axis in enumerate(op.index) if factors.is_computed(axis))
        return {i: self.dim(op.index[i][0].size) for i in computed}

    def steps(self, index: Index) -> dict[str, int]:
        """The coordinates on which an index depends, each with the run of positions that share a value."""
        steps: dict[str, int] = {}
        for factor in factors.flat(index):
            name = str(factors.coordinate_of(factor.source))
            if isinstance(factor.source, TileNumber):
                steps[name] = math.gcd(steps.get(name, 0), self.tile[name])
            elif factor.source in self.coordinates and not (self.tile and name == "b"):
                steps[name] = math.gcd(steps.get(name, 0), factor.step.literal or 1)
        return steps | {"m": 1} if "m" in steps and self.grouped_rows else steps

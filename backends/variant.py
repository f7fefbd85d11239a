"""Variants: which calls a build is tuned for. Only here are they packed into the native entry's bits."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ..runtime.native import UNALIGNED_SHIFT, variant_code, variant_parts
from .size_class import SIZE_CLASSES

TRANSPOSED = ("a_transposed", "b_transposed")
"""An operand comes with its other axis contiguous."""
UNALIGNED = ("a_unaligned", "b_unaligned", "epilogue_unaligned")
"""TMA cannot take an operand, or one of the epilogue's full-size inputs and outputs, where it lies."""
GEMMS_WITH_TRANSPOSED, GEMMS_WITH_UNALIGNED = UNALIGNED_SHIFT // len(TRANSPOSED), 8
"""How many of a function's GEMMs a variant's number has room for."""


class LayoutFlag(NamedTuple):
    """One way in which the tensors of a function's GEMM number `gemm` differ from the usual."""

    gemm: int
    kind: str

    @property
    def bit(self) -> int:
        if self.kind in TRANSPOSED:
            return len(TRANSPOSED) * self.gemm + TRANSPOSED.index(self.kind)
        return UNALIGNED_SHIFT + len(UNALIGNED) * self.gemm + UNALIGNED.index(self.kind)


Layouts: TypeAlias = frozenset[LayoutFlag]
_FLAGS = (
    *(LayoutFlag(gemm, kind) for gemm in range(GEMMS_WITH_TRANSPOSED) for kind in TRANSPOSED),
    *(LayoutFlag(gemm, kind) for gemm in range(GEMMS_WITH_UNALIGNED) for kind in UNALIGNED),
)


def pack_layouts(layouts: Layouts) -> int:
    return sum(1 << flag.bit for flag in layouts)


def unpack_layouts(bits: int) -> Layouts:
    return frozenset(flag for flag in _FLAGS if bits >> flag.bit & 1)


def parse_layouts(text: str) -> Layouts:
    """Reads "b_transposed, 1:a_unaligned", where a number names a later GEMM. Raises ValueError."""
    by_name = {f"{flag.gemm}:{flag.kind}": flag for flag in _FLAGS}
    names = [word if ":" in word else f"0:{word}" for word in re.findall(r"[^,\s]+", text)]
    if not by_name.keys() >= set(names):
        kinds = ", ".join(TRANSPOSED + UNALIGNED)
        raise ValueError(
            f"layouts lists some of {kinds}, each perhaps after a GEMM's number and ':', not {text!r}"
        )
    return frozenset(by_name[name] for name in names)


class OperandLayouts(NamedTuple):
    """The flags of one GEMM."""

    a_transposed: bool = False
    b_transposed: bool = False
    a_unaligned: bool = False
    b_unaligned: bool = False
    epilogue_unaligned: bool = False

    @staticmethod
    def of(layouts: Layouts, gemm: int) -> "OperandLayouts":
        return OperandLayouts(**{flag.kind: True for flag in layouts if flag.gemm == gemm})


@dataclass(frozen=True)
class Variant:
    """Every variant gives the right result for every call. A plan's layout checks find a call's `layouts`."""

    size_class: str = "general"
    layouts: Layouts = frozenset()

    @staticmethod
    def from_code(code: int) -> "Variant":
        size_class, bits = variant_parts(code)
        return Variant(SIZE_CLASSES[size_class], unpack_layouts(bits))

    @property
    def code(self) -> int:
        """Its number in the native entry and in saved kernels."""
        return variant_code(SIZE_CLASSES.index(self.size_class), pack_layouts(self.layouts))

    @property
    def aligned(self) -> "Variant":
        """The variant that the same call would want if TMA could take all its tensors."""
        return replace(self, layouts=frozenset(flag for flag in self.layouts if flag.kind in TRANSPOSED))

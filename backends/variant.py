"""Variants: which calls a build is meant for. Only here are layouts packed into the native entry's bits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ..runtime.native import UNALIGNED_SHIFT

TRANSPOSED = ("a_transposed", "b_transposed")
"""An operand comes with its other axis contiguous."""
UNALIGNED = ("a_unaligned", "b_unaligned", "epilogue_unaligned")
"""TMA cannot take an operand, or one of the epilogue's full-size inputs and outputs, where it lies."""
GEMMS_WITH_TRANSPOSED, GEMMS_WITH_UNALIGNED = UNALIGNED_SHIFT // len(TRANSPOSED), 8
"""How many of a function's GEMMs those bits have room for."""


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


def aligned(layouts: Layouts) -> Layouts:
    """Those that the same call would have if TMA could take all its tensors."""
    return frozenset(flag for flag in layouts if flag.kind in TRANSPOSED)


Fields: TypeAlias = tuple[tuple[str, Any], ...]
"""A dictionary that can be hashed."""


def frozen(fields: Mapping[str, Any]) -> Fields:
    return tuple(sorted(fields.items()))


@dataclass(frozen=True)
class Variant:
    """One build of a program. Each gives the right result for every call, and the general one is `Variant()`.

    `schedules` has one for each GEMM, and `shapes` some of the sizes that they are meant for. Unless they
    were `tuned` there, a schedule gives way to another if its build spills.
    """

    layouts: Layouts = frozenset()
    schedules: tuple[Fields, ...] = ()
    shapes: tuple[Fields, ...] = ()
    tuned: bool = False

    @property
    def gemms(self) -> list[dict[str, Any]]:
        return list(map(dict, self.schedules))

    @property
    def sizes(self) -> list[dict[str, int]]:
        return list(map(dict, self.shapes))

"""Gives a tensor map to each of a prologue's boxes that TMA can load."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from ....backends.prologue import VECTOR_BITS, WORD_BITS, InputBox, may_shuffle_k
from ....dialects import tile
from ....dialects.core.factors import Axis
from ...schedule.views import matrix_view
from ..launching import GemmLaunch
from .nibbles import nibble_load

_SHORTEST_LINE_BITS = 512
"""TMA takes about as long over a shorter line."""
_MOST_BOX_EXTENT = 256


class MappedBox(NamedTuple):
    """`coordinates` are those of the launch's view number `view`. The first still counts elements."""

    box: InputBox
    view: int
    coordinates: tuple[Axis, ...]


def _line_bits(box: InputBox) -> int:
    """Those of a step of the last mode, if they lie without gaps. Otherwise 0."""
    *along, last = box.modes
    ends = [box.bits, *(mode.stride * mode.extent for mode in along)]
    is_dense = all(mode.stride == end for mode, end in zip(along, ends, strict=False))
    return ends[-1] if is_dense and {mode.source for mode in along} == {"row", "k"} - {last.source} else 0


def _is_read_in_lines(launch: GemmLaunch, op: tile.PrologueOp, load: tile.LoadOp, box: InputBox) -> bool:
    """Whether K will be shuffled, so that the four lanes of a row read 64 bytes at once."""
    kernel, values = launch.kernel, itertools.chain(*(each.results for each in op.body.ops))
    may_shuffle = may_shuffle_k(launch.schedule) and not kernel.gathers[0] and not kernel.all(tile.AddendOp)
    return may_shuffle and any(nibble_load(each, {load: box}) for each in values)


def mapped_box(launch: GemmLaunch, op: tile.PrologueOp, load: tile.LoadOp, box: InputBox) -> MappedBox | None:
    """Only B's boxes are mapped. A often has fewer rows than a tile, and TMA is slow to fill the others.

    TMA fills a line's padding with the elements that follow it, which costs it a sector. So the shortest
    lines lose their padding where they are read without bank conflicts anyway.
    """
    is_regular = box.linear and box.steady and box.vector * box.bits == VECTOR_BITS and not load.computed
    if not launch.by_tma or not is_regular or op.side == 0:
        return None
    line, (*along, last) = _line_bits(box), box.modes
    is_along_k = last.source == "row"
    if line < _SHORTEST_LINE_BITS or max(last.stride // WORD_BITS, last.extent) > _MOST_BOX_EXTENT:
        return None
    view = matrix_view(load, *(("k", op.row) if is_along_k else (op.row, "k")))
    if view is None:
        return None
    if line == _SHORTEST_LINE_BITS and _is_read_in_lines(launch, op, load, box):
        box = replace(box, modes=(*along, last := last._replace(stride=line)))
    number = launch.optional_view(load.tensor, view, (last.stride // WORD_BITS, last.extent))
    return MappedBox(box, number, view.coordinates)

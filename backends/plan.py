"""What the host does for one call: the contract between the printers and the native entry.

Every GPU kernel takes one parameter, a block of bytes aligned to 64:

1. a 128-byte tensor map for each of `Launch.views`;
2. a 64-bit word for each of `Launch.sizes`;
3. for each of `Launch.buffers`, a tensor's address and then its strides in elements, a word each,
   or a host scalar's bits in the low end of one word;
4. a word with the caller's tile swizzle, or 0 for the schedule's.

A kernel that is started by host code of its own gets, in place of each tensor map, eleven words: the
view's address, five sizes and five strides in bytes.

Tensors of 4-bit types appear to the device as bytes: their last axis is halved, in views too.
"""

from dataclasses import dataclass
from typing import Literal

from ..dialects.core.dims import Dim, Facts
from ..dialects.core.types import Element
from .formula import Formula
from .variant import Fields, LayoutFlag, Layouts

Role = Literal["argument", "result", "workspace"]
PRELUDE = "from fgc.backends.cutedsl.prelude import *"
"""The first line of a kernel that is printed for CuTeDSL."""


@dataclass(frozen=True)
class Buffer:
    """An argument, a result, or a temporary in the workspace. A host scalar has no shape."""

    name: str
    role: Role
    element: Element
    shape: tuple[Dim, ...] | None


@dataclass(frozen=True)
class Piece:
    """`size` positions along one axis of a buffer, `step` apart."""

    axis: int
    step: Dim
    size: Dim


@dataclass(frozen=True)
class View:
    """Part of a buffer as TMA sees it: up to five dimensions, the contiguous one first.

    A dimension is a run of pieces, slowest first, that must collapse to one stride; no pieces means
    size 1. Where the caller's strides or address rule that out, the host copies the view to or from an
    aligned temporary.

    TMA clips a box only at a dimension's end, and a group of rows may end anywhere. So the tensor map of a
    `clipped` view starts one box of rows early and is one box high, and a last dimension with the rows'
    stride slides it down. To store `count` rows from `row` on, the coordinates along those two are
    `box[1] - count` and `row + count`.

    An `optional` view is never copied. If TMA cannot take it in whole 16-byte units its tensor map is all
    zeros, and the kernel reads the buffer itself. The map's first dimension counts words of four bytes.
    """

    buffer: int
    origin: tuple[Dim, ...]
    dims: tuple[tuple[Piece, ...], ...]
    box: tuple[int, ...]
    swizzle: int  # in bytes: 32, 64, 128, or 16 for none
    written: bool = False
    row_step: int = 1  # TMA takes every `row_step`th position of the box's second dimension
    tf32: bool = False  # TMA rounds f32 to tf32 as it loads
    clipped: bool = False
    shortened: bool = False  # the box has no more rows than the view, and at least one
    added: bool = False  # TMA may add f32 to what is there, so a temporary must start as a copy
    l2_promotion: int = 128  # the bytes that L2 fetches from memory at a time
    optional: bool = False


@dataclass(frozen=True)
class LayoutCheck:
    """A view that the host only measures, to find a call's layouts. All variants have the same.

    The flag `transposed` is set if the second dimension is the better one to take as contiguous. The flag
    `unaligned` is set if TMA cannot take the view as it lies, nor transposed if the kernel `transposes`.
    """

    view: View
    transposed: LayoutFlag | None = None
    transposes: bool = True
    unaligned: LayoutFlag | None = None


@dataclass(frozen=True)
class Launch:
    """One GPU kernel. Its grid is one-dimensional, and each CTA loops until the work is done.

    The grid has `work * max(spread, 1)` clusters, or as many as the device holds at once if that is
    fewer. With no `work`, nothing is launched.
    """

    source: str
    threads: int
    cluster: int
    shared_bytes: int
    work: Dim
    spread: Dim
    views: tuple[View, ...]
    sizes: tuple[str, ...]
    buffers: tuple[int, ...]
    limited: tuple[Dim, ...] = ()  # extents that the kernel indexes with 32 bits
    most_clusters: int | None = None  # for which its workspace has room
    only_copies: bool = False  # its second buffer to its first, so it has no work where they are one tensor

    @property
    def is_cutedsl(self) -> bool:
        """The EVT backend has such kernels too, for the ops on whole tensors."""
        return self.source.startswith(PRELUDE)


@dataclass(frozen=True)
class Padding:
    """A result to fill with zeros first, unless the kernels write all of its `written` elements."""

    buffer: int
    written: Dim


@dataclass(frozen=True)
class Plan:
    """A whole program. `buffers` lists the arguments, then the results, then the temporaries."""

    name: str
    arch: str
    layouts: Layouts
    facts: Facts
    derived: tuple[tuple[str, Dim], ...]  # sizes that follow from those which the arguments bind
    cycles: Formula  # the cost model's estimate of a call
    buffers: tuple[Buffer, ...]
    in_place: frozenset[tuple[int, int]]  # (result, argument) buffers that may be the same tensor
    paddings: tuple[Padding, ...]
    launches: tuple[Launch, ...]
    backend: str = "cutedsl"  # with "evt", its C++ kernel number i is started by `fgc_start_i`
    layout_checks: tuple[LayoutCheck, ...] = ()
    tuned_shapes: tuple[Fields, ...] = ()  # at which its schedules were measured to be the fastest

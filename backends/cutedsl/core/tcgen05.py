"""The PTX instructions of Blackwell's tensor cores, and their descriptors. None has run on a GPU.

`ctas` is an instruction's `cta_group`: 1, or 2 for a CTA pair. An address in tensor memory (TMEM) has the
lane in its high half and the column in its low half.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .dsl import Value, as_value, asm
from .ptx import registers

LANE_SHIFT = 16
DESCRIPTOR_VERSION = 1 << 46
"""With this bit, `wgmma`'s descriptor of a swizzled operand is `tcgen05`'s."""
SCALES_DESCRIPTOR = DESCRIPTOR_VERSION | 8 << 32
"""Less its address. An atom of scales is 32 lines of 16 bytes with no swizzle, so 8 lines take 8 units."""

_FORMATS = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "s8": 1, "f4E2M1FN": 1}
_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "u8": "i8", "s8": "i8"}


@dataclass(frozen=True)
class Mma:
    """An MMA over 32 bytes of K. `block` is how many terms share a scale, if the tensor cores read scales."""

    ctas: int
    rows: int
    columns: int
    elements: tuple[str, str]
    k_major: tuple[bool, bool]
    block: int | None = None

    @property
    def accumulator(self) -> str:
        return "i32" if self.kind == "i8" else "f32"

    @property
    def kind(self) -> str:
        if self.block is None:
            return _KINDS.get(self.elements[0], "f8f6f4")
        if self.elements[0] != "f4E2M1FN":
            return "mxf8f6f4.block_scale"
        return f"{'mxf4nvf4' if self.block == 16 else 'mxf4'}.block_scale.block{self.block}"

    def descriptor(self, first_scale: int = 0) -> int:
        """The instruction descriptor. `first_scale` is the MMA's first byte in each word of scales."""
        a, b = (_FORMATS[each] for each in self.elements)
        majors = (not self.k_major[0]) << 15 | (not self.k_major[1]) << 16
        common = a << 7 | b << 10 | majors | self.columns // 8 << 17 | self.rows // 16 << 24
        if self.block is None:
            return common | (2 if self.kind == "i8" else 1) << 4
        return common | first_scale << 4 | (self.block == 32) << 23 | first_scale << 29

    def issue(
        self,
        accumulator: Value,
        a: Value,
        b: Value,
        adds: Value | bool,
        scales: Sequence[Value] = (),
        first_scale: int = 0,
    ) -> None:
        """One thread calls this. Unless it `adds`, the MMA overwrites the accumulator."""
        instruction = f"tcgen05.mma.cta_group::{self.ctas}.kind::{self.kind}"
        operands = [accumulator, a, b, self.descriptor(first_scale), as_value(adds, "i1"), *scales]
        asm(f"{instruction} [$0], $1, $2, $3, {'[$5], [$6], ' * bool(scales)}$4;", operands)


def allocate(result: Value, columns: int, ctas: int) -> None:
    """One warp of each CTA calls this, and the address lands in shared memory. Nothing more is allocated."""
    asm(f"tcgen05.alloc.cta_group::{ctas}.sync.aligned.shared::cta.b32 [$0], {columns};", [result])
    asm(f"tcgen05.relinquish_alloc_permit.cta_group::{ctas}.sync.aligned;")


def free(address: Value, columns: int, ctas: int) -> None:
    asm(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, {columns};", [address])


def copy_scales(address: Value, descriptor: Value, ctas: int) -> None:
    """Copies an atom to four columns, in each quarter of the lanes. It keeps its order with the MMAs."""
    asm(f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [$0], $1;", [address, descriptor])


def commit(barrier: Value, ctas: int, mask: Value | int | None) -> None:
    """Once this thread's MMAs so far have finished, arrives on an mbarrier in this CTA.

    With a `mask` of ranks, it arrives in each of those CTAs instead.
    """
    instruction = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if mask is None:
        asm(f"{instruction}.b64 [$0];", [barrier])
    else:
        narrowed = ".reg .b16 mask; cvt.u16.u32 mask, $1;"
        asm(f"{{ {narrowed} {instruction}.multicast::cluster.b64 [$0], mask; }}", [barrier, mask])


def fence_before_sync() -> None:
    asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    asm("tcgen05.fence::after_thread_sync;")


def load(address: Value, columns: int, element: str) -> list[Value]:
    """Starts reading 16 lanes of the warp's own quarter, as `wgmma` lays them out. `columns` is 8 to 64."""
    count = columns // 2
    instruction = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32"
    return asm(f"{instruction} {registers(0, count)}, [${count}];", [address], [element] * count)


def wait_loads(values: Sequence[Value]) -> list[Value]:
    """Passing the values through keeps their uses after the wait."""
    return asm("tcgen05.wait::ld.sync.aligned;", values, [each.element for each in values], tied=len(values))

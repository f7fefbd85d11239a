"""The SM80 mainloop where an operand has a prologue.

The prologue's boxes load beside the other operand, and each warp computes the fragments that it multiplies.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..core import ptx
from ..core.dsl import Value, constant
from .prologue_boxes import BoxLoader
from .prologue_fragments import K_BLOCK, MATRIX, Fragments, Span, row_totals
from .promotion import Scale
from .sm80_multistage import Multistage


class PrologueMultistage(Multistage):
    """A prologue's sums follow the accumulators, and a k-block's share of them follows its fragments."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        s, prologues = self.schedule, self.graph.prologues
        thread, self.side = self.warp * ptx.WARP_THREADS + self.lane, prologues[0].side
        self.loaders += [BoxLoader(each, self.work, self.tile_k, thread, s.threads) for each in prologues]
        self.share = s.tile_m // s.warps_m if self.side == "a" else s.tile_n // s.warps_n // len(prologues)
        self.sums = len(prologues[0].terms) * self.share // MATRIX
        self.accumulator_types += ["f32"] * self.sums

    def run(self) -> Sequence[Value]:
        totals, count = super().run(), self.schedule.accumulator_registers
        return [*totals[:count], *row_totals(totals[count:])]

    def _reader(self, stage: Value, k_tile: Value, whole: bool) -> Callable[[int], list[Value]]:
        first, rows = self.warp_along(self.side) * self.share, range(0, self.share, MATRIX)
        span = Span(stage, k_tile, self.tile_k, 0, self.tile_k)
        operands = [
            Fragments(each, self.work, span, first, rows, self.lane, masked=not whole)
            for each in self.graph.prologues
        ]
        read_other = super()._reader(stage, k_tile, whole)
        # A's four matrices go down the rows first, and B's along K.
        order = list(itertools.product((0, MATRIX), repeat=2))
        order = [(down, deep) for deep, down in order] if self.side == "a" else order

        def read(k_block: int) -> list[Value]:
            ks = range(k_block * K_BLOCK, (k_block + 1) * K_BLOCK, MATRIX)
            for each in operands:
                each.fetch(ks)
            other = read_other(k_block)
            places = itertools.product(operands, rows[::2], order)
            own = [each.register(top + down, ks[0] + deep) for each, top, (down, deep) in places]
            shares = operands[0].added([constant(-0.0, "f32")] * self.sums, ks)
            return [*own, *other, *shares] if self.side == "a" else [*other, *own]

        return read

    def _mma(self, accumulators: list[Value], fragments: Sequence[Value], scale: Scale | None) -> None:
        super()._mma(accumulators, fragments, scale)
        for i in range(-self.sums, 0):
            accumulators[i] += fragments[i]

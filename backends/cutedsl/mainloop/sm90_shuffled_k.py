"""Reorders K within the stages of a GEMM with few rows, to suit 4-bit weights as they lie in memory.

`wgmma` gives lane q of a row the k `2q` and `2q + 1` of every 8: one byte of each word of such weights, whose
nibbles must then be moved apart. But a sum may take K in any order, if both operands do. In each run of 128,
lane q takes the 32 k from `32q` on, which are one vector with few scales. Nibbles i and i + 4 of a word are
16 bits apart already, so they make a pair. A producer warp puts A in that order:

    the MMAs' k    32w + 8i + 2q + half
    the GEMM's k   32q + 8w + i + 4 half
"""

import itertools

from ...prologue import SHUFFLED_K, may_shuffle_k
from ...schedule import K_BYTES
from ..core import ptx
from ..core.dsl import Value, as_value, loop
from ..core.graph import KernelGraph, Load, Nibbles, Position
from ..core.ptx import VECTOR_BYTES
from .prologue_fragments import MATRIX, Fragments, used_nodes
from .sm90_operands import OperandStages

_LANE_K = SHUFFLED_K // 4
_HALVES = (0x5410, 0x7632)
"""For `prmt`: the low halves of two words, and their high halves."""


def shuffles_k(graph: KernelGraph, stages: OperandStages) -> bool:
    """Only the nibbles may differ within a word's 8 k, and A must come whole to this CTA, by TMA."""
    nodes = [node for each in graph.prologues for node in used_nodes(each)]
    by_word = all(node.steps.get("k", 0) % MATRIX == 0 for node in nodes if isinstance(node, Load | Position))
    by_tma = stages.a.k_major and not stages.gathers and not graph.addends
    has_nibbles = any(isinstance(node, Nibbles) for node in nodes)
    is_deep = stages.parts * stages.tile_k >= SHUFFLED_K
    return may_shuffle_k(stages.schedule) and is_deep and by_tma and has_nibbles and by_word


def shuffle_k(stages: OperandStages, stage: Value, rows: Value, lane: Value) -> None:
    """A warp reorders a stage's first `rows` of A in place, 8 at a time. Each lane takes one w of a row."""
    row, w = lane % MATRIX, lane // MATRIX
    in_line = K_BYTES // VECTOR_BYTES

    def offset(vector: Value) -> Value:
        return vector // in_line * stages.part_bytes + row * K_BYTES + (vector % in_line ^ row) * VECTOR_BYTES

    def shuffle_rows(top: Value) -> None:
        runs = [
            stage + top * K_BYTES + part * stages.part_bytes
            for part in range(0, stages.parts, SHUFFLED_K // stages.tile_k)
        ]
        held = [[ptx.load_shared(run + offset(w + 4 * q), VECTOR_BYTES) for q in range(4)] for run in runs]
        ptx.sync_warp()  # every lane has read what the others overwrite
        for (run, vectors), i in itertools.product(zip(runs, held, strict=True), range(4)):
            pairs = [ptx.pick_bytes(each[i // 2], each[i // 2 + 2], _HALVES[i % 2]) for each in vectors]
            ptx.store_shared(run + offset(w * 4 + i), VECTOR_BYTES, pairs)

    loop(0, as_value(rows), MATRIX, shuffle_rows)
    ptx.fence_for_tma()  # `wgmma` reads through the same proxy as TMA


class ShuffledFragments(Fragments):
    """The point at k = 8w + 2i stands for the pair of nibbles i and i + 4 in the lane's word w."""

    lane_k = _LANE_K

    def own_k(self, k: int) -> int:
        run, w, i = k // SHUFFLED_K, k % SHUFFLED_K // _LANE_K, k % _LANE_K // MATRIX
        return run * SHUFFLED_K + w * MATRIX + 2 * i

    def word(self, node: Load, row: int, k: int) -> Value:
        return self.word_in(node, row, k - k % MATRIX, by_quad=False)

    def nibbles(self, node: Load, row: int, k: int) -> tuple[Value, int]:
        return self.word(node, row, k), k % MATRIX // 2 * 4

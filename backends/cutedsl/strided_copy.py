"""The strided copy that takes tensors to and from the layouts that TMA needs.

Its parameter is 64-bit words: the source (0 to write zeros), the destination, the bytes in an element,
the number of elements, the rank, and then for each dimension, fastest first, its size and its strides
in bytes at the source and at the destination.
"""

from . import ptx
from .dsl import ParameterBlock, Value, constant, loop, when

_HEADER_WORDS = 5
_MAX_RANK = 12


class StridedCopy:
    threads = 256
    parameter_bytes = 8 * (_HEADER_WORDS + 3 * _MAX_RANK)

    def __call__(self, block: ParameterBlock) -> None:
        source, destination, size, count, rank = (block.word(i) for i in range(_HEADER_WORDS))

        def descend(axis: Value, rest: Value, read: Value, written: Value) -> list[Value]:
            extent, *strides = (block.word(axis * 3 + (_HEADER_WORDS + i)) for i in range(3))
            outer = rest // extent
            position = rest - outer * extent
            return [outer, read + position * strides[0], written + position * strides[1]]

        def copy(index: Value) -> None:
            _, read, written = loop(0, rank, 1, descend, [index, source, destination])
            for width in (1, 2, 4, 8):
                with when(size.equals(width)):
                    ptx.store_global(written, width, [ptx.load_global(read, width, source.compare("ne", 0))])

        threads = constant(self.threads, "i64")
        ptx.follow_previous_kernel()
        first = threads * ptx.special("ctaid.x") + ptx.special("tid.x")
        loop(first, count, threads * ptx.special("nctaid.x"), copy)

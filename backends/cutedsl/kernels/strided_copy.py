"""The strided copy that takes tensors to and from the layouts that TMA needs.

Its parameter is 64-bit words: the source (0 to write zeros), the destination, the bytes in an element,
the number of elements, the rank, and then for each dimension, fastest first, its size and its strides
in bytes at the source and at the destination. Dimensions past the rank have size 1.
"""

from ..core import ptx
from ..core.dsl import ParameterBlock, Value, constant, loop, when

_HEADER_WORDS = 5
_MAX_RANK = 12
_BAND = 8
"""How many neighbours along the second dimension a thread copies, for one round of divisions."""


def _dimension(block: ParameterBlock, axis: Value | int) -> list[Value]:
    return [block.word(axis * 3 + (_HEADER_WORDS + i)) for i in range(3)]


class StridedCopy:
    name = "fgc_strided_copy"
    threads = 256
    ctas_per_sm = 1
    parameter_bytes = 8 * (_HEADER_WORDS + 3 * _MAX_RANK)

    def __call__(self, block: ParameterBlock) -> None:
        source, destination, size, count, rank = (block.word(i) for i in range(_HEADER_WORDS))

        (length, *along), (height, *down) = (_dimension(block, axis) for axis in range(2))
        bands = (height + (_BAND - 1)) // _BAND

        def descend(axis: Value, rest: Value, read: Value, written: Value) -> list[Value]:
            extent, *strides = _dimension(block, axis)
            outer = rest // extent
            position = rest - outer * extent
            return [outer, read + position * strides[0], written + position * strides[1]]

        def copy(index: Value) -> None:
            band = index // length
            outer, column = band // bands, index - band * length
            top = (band - outer * bands) * _BAND
            starts = (
                source + column * along[0] + top * down[0],
                destination + column * along[1] + top * down[1],
            )
            _, read, written = loop(2, rank, 1, descend, [outer, *starts])
            inside = [top + i < height for i in range(_BAND)]
            for width in (1, 2, 4, 8):
                with when(size.equals(width)):
                    values = [
                        ptx.load_global(read + down[0] * i, width, each & source.compare("ne", 0))
                        for i, each in enumerate(inside)
                    ]
                    for i, value in enumerate(values):
                        ptx.store_global(written + down[1] * i, width, [value], inside[i])

        threads = constant(self.threads, "i64")
        ptx.follow_previous_kernel()
        first = threads * ptx.special("ctaid.x") + ptx.special("tid.x")
        loop(first, count // height * bands, threads * ptx.special("nctaid.x"), copy)

"""The device's side of the parameter block that `fgc.backends.plan` describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import formats, ptx
from .dsl import ParameterBlock, Value, as_value, constant

Index = Sequence[Value | int]

_TENSOR_MAP_BYTES = 128
_WORD_BYTES = 8


@dataclass(frozen=True)
class ParameterLayout:
    """How many tensor maps and sizes a kernel takes, and each buffer's type and rank."""

    views: int
    sizes: int
    buffers: tuple[tuple[str, int], ...]

    @property
    def size(self) -> int:
        buffer_words = sum(1 + rank for _, rank in self.buffers)  # an address and the strides
        words = self.sizes + buffer_words + 1  # the last is the raster swizzle
        return _TENSOR_MAP_BYTES * self.views + _WORD_BYTES * words


@dataclass(frozen=True)
class Tensor:
    """A tensor in global memory, read and written one element at a time."""

    element: str
    base: Value
    strides: tuple[Value, ...]

    @property
    def packed(self) -> bool:
        return formats.BITS[self.element] == 4

    @property
    def element_bytes(self) -> int:
        return max(formats.BITS[self.element] // 8, 1)

    def address(self, index: Index) -> Value:
        if self.packed:
            index = [*index[:-1], index[-1] // 2]
        offsets = (stride * position for stride, position in zip(self.strides, index, strict=True))
        return self.base + sum(offsets, constant(0, "i64")) * self.element_bytes

    def read(self, index: Index, condition: Value | bool) -> Value:
        bits = ptx.load_global(self.address(index), self.element_bytes, condition)
        if self.packed:
            nibble = as_value(index[-1]).to("i32") % 2
            bits = (bits >> nibble * 4) & 0xF
        return formats.from_bits(bits, self.element)

    def write(self, index: Index, values: Sequence[Value], condition: Value | bool) -> None:
        """Writes consecutive elements of the last axis: whole bytes, for a 4-bit type."""
        count = 2 if self.packed else 1
        for i in range(0, len(values), count):
            bits = formats.pack(values[i : i + 2])[0] if self.packed else formats.to_bits(values[i])
            address = self.address([*index[:-1], index[-1] + i] if i else index)
            ptx.store_global(address, self.element_bytes, [bits], condition)

    def scalar(self) -> Value:
        """The value of a host scalar, which stands where a tensor has its address."""
        words = ptx.halves(self.base)
        return formats.unpack(words, self.element, 1)[0]


class Parameters:
    """The values in a parameter block. `raster_swizzle` is the caller's, or 0 for the schedule's."""

    def __init__(self, layout: ParameterLayout, block: ParameterBlock) -> None:
        self.views = [block.address(_TENSOR_MAP_BYTES * i) for i in range(layout.views)]
        first_word = _TENSOR_MAP_BYTES * layout.views // _WORD_BYTES
        words = (block.word(i) for i in range(first_word, layout.size // _WORD_BYTES))
        self.sizes = [next(words) for _ in range(layout.sizes)]
        self.buffers = [
            Tensor(element, next(words), tuple(next(words) for _ in range(rank)))
            for element, rank in layout.buffers
        ]
        self.raster_swizzle, self._block = next(words), block
        self._numbers = {view: number for number, view in enumerate(self.views)}

    def is_encoded(self, view: Value) -> Value:
        """Whether an optional one of `views` has a tensor map, which starts with an address."""
        return self._block.word(_TENSOR_MAP_BYTES * self._numbers[view] // _WORD_BYTES).equals(0) ^ 1

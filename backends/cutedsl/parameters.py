"""The device's side of the parameter block that `fgc.backends.plan` describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import formats, ptx
from .dsl import ParameterBlock, Value, as_value, constant

Index = Sequence[Value | int]


@dataclass(frozen=True)
class Signature:
    """How many tensor maps and sizes a kernel takes, and each buffer's type and rank."""

    views: int
    sizes: int
    buffers: tuple[tuple[str, int], ...]

    @property
    def size(self) -> int:
        return 128 * self.views + 8 * (self.sizes + sum(1 + rank for _, rank in self.buffers) + 1)


@dataclass(frozen=True)
class Tensor:
    """A tensor in global memory, read and written one element at a time."""

    element: str
    base: Value
    strides: tuple[Value, ...]

    @property
    def packed(self) -> bool:
        return self.element == "f4E2M1FN"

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
            bits = bits >> as_value(index[-1]).to("i32") % 2 * 4 & 15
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
    def __init__(self, signature: Signature, block: ParameterBlock) -> None:
        self.views = [block.address(128 * i) for i in range(signature.views)]
        words = (block.word(i) for i in range(16 * signature.views, signature.size // 8))
        self.sizes = [next(words) for _ in range(signature.sizes)]
        self.buffers = [
            Tensor(element, next(words), tuple(next(words) for _ in range(rank)))
            for element, rank in signature.buffers
        ]
        self.swizzle = next(words)

"""Gathers the elements that an access has in a thread's block into the widest vectors that they make."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..core import formats, ptx
from ..core.dsl import Value
from .graph import Access
from .indices import Digit, Pair, grains_of, side_of


class Element(NamedTuple):
    """An access's element with this `number`, at these offsets in a block."""

    offsets: Pair
    number: int


class Vectors:
    """An access in any block of this shape, as vectors of `width` elements. They hold under `conditions`."""

    def __init__(self, access: Access, shape: Pair) -> None:
        self.access, self.shape, self.grains = access, shape, grains_of(access.digits, shape)
        along = () if access.contiguous is None else access.index[access.contiguous]
        self._inline = [
            each for each in along if isinstance(each.source, str) and isinstance(each.weight, int)
        ]
        self._elements: dict[tuple[Hashable, int], Element] = {}
        for i in range(shape[0]):
            for j in range(shape[1]):
                for element in (Element((i, j), number) for number in range(access.count)):
                    self._elements.setdefault(self._place(element), element)
        self.width = 8 * ptx.VECTOR_BYTES // formats.BITS[access.tensor.element]
        while self.width > 1 and not self._allows(self.width):
            self.width //= 2

    @property
    def bytes(self) -> int:
        return self.width * formats.BITS[self.access.tensor.element] // 8

    def _place(self, element: Element) -> tuple[Hashable, int]:
        """What tells an element's line of neighbours from the others, and its position in that line."""
        offsets = {each: each.offset(element.offsets, self.grains) for each in self.access.digits}
        grain = tuple(offset // size for offset, size in zip(element.offsets, self.grains, strict=True))
        position = element.number
        for each in self._inline:
            assert isinstance(each.weight, int)
            position += offsets.pop(each) * each.weight
        return (grain, *offsets.values()), position

    def _multiple(self, digit: Digit) -> int:
        """A number that divides the digit's value at the start of every line."""
        if digit not in self._inline:
            return digit.source if isinstance(digit.source, int) else 1
        assert isinstance(digit.source, str)
        return 0 if digit.is_static(self.grains) else digit.run(self.grains[side_of(digit.source)])

    def _allows(self, width: int) -> bool:
        axis = self.access.contiguous
        if self.shape == (1, 1) or axis is None or axis in self.access.limits:
            return False
        literal = ((each, each.weight) for each in self.access.index[axis] if isinstance(each.weight, int))
        return all(self._multiple(each) * weight % width == 0 for each, weight in literal) and all(
            (line, position // width * width + i) in self._elements
            for line, position in self._elements
            for i in range(width)
        )

    def conditions(self) -> Iterator[Value]:
        tensor, contiguous = self.access.tensor, self.access.contiguous
        for each in self.access.digits:
            yield from each.conditions(self.shape, self.grains)
        if self.width == 1 or contiguous is None:
            return
        yield tensor.strides[contiguous].equals(1)
        addends = tensor.base  # of an address, in bytes
        for axis, digits in enumerate(self.access.index):
            for each in digits:
                if axis != contiguous:
                    addends |= (
                        tensor.strides[axis] * each.weight * self._multiple(each) * tensor.element_bytes
                    )
                elif isinstance(each.weight, Value):
                    yield (each.weight * self._multiple(each) % self.width).equals(0)
        yield (addends % self.bytes).equals(0)

    def holding(self, element: Element) -> tuple[Element, int]:
        """The first element of the vector that has this one, and this one's place in it."""
        line, position = self._place(element)
        return self._elements[line, position - position % self.width], position % self.width

    def __iter__(self) -> Iterator[list[Element]]:
        for line, position in self._elements:
            if position % self.width == 0:
                yield [self._elements[line, position + i] for i in range(self.width)]

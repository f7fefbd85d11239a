"""The least work that a call needs, and the most that a GPU can do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...dialects import epi
from ...dialects.core.types import Element, ScalarType, type_of
from ...dialects.reference.arguments import shape_of
from ...runtime import device

_OPERATIONS_A_CYCLE = {80: 2048, 86: 1024, 87: 2048, 89: 1024, 90: 4096, 100: 8192, 120: 1024}
"""Dense 16-bit multiplications and additions by one SM, from each compute capability up to the next."""


@dataclass(frozen=True)
class Gpu:
    """The peaks are nominal: at the highest clocks, on the fastest cards of the architecture."""

    name: str
    capability: int
    cycles_a_second: float  # of all its SMs together
    bytes_a_second: float

    @staticmethod
    def of(index: int) -> "Gpu":
        names = ("MULTIPROCESSOR_COUNT", "CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
        count, kilohertz, memory_kilohertz, bits = (device.device_attribute(index, name) for name in names)
        peaks = count * kilohertz * 1e3, 2 * memory_kilohertz * 1e3 * bits / 8
        return Gpu(device.device_name(index), device.device_capability(index), *peaks)

    def operations_a_second(self, element: Element) -> float:
        """A float that the tensor cores lack counts as the narrowest that they have."""
        at_16_bits = _OPERATIONS_A_CYCLE[max(each for each in _OPERATIONS_A_CYCLE if each <= self.capability)]
        narrowest = 4 if self.capability >= 100 else 8 if self.capability >= 89 else 16
        bits = max(element.bits, narrowest if element.is_float else 8)
        return self.cycles_a_second * at_16_bits * 16 / bits


@dataclass(frozen=True)
class Work:
    """`matmuls` has each one's operations and operands' type. `bytes` count each tensor once."""

    matmuls: tuple[tuple[int, Element], ...]
    bytes: float

    @property
    def operations(self) -> int:
        return sum(count for count, _ in self.matmuls)

    @staticmethod
    def of(function: epi.FuncOp, sizes: Mapping[str, int]) -> "Work":
        matmuls = []
        for matmul in function.matmuls:
            left = type_of(matmul.operands[0])
            shape = shape_of(matmul.type, sizes)[matmul.grouped_axis == "k" :]  # such groups share out K
            matmuls.append((2 * math.prod(shape) * left.shape[-1].evaluate(sizes), left.element))
        tensors = [type_of(value) for value in (*function.body.args, *function.returned)]
        moved = sum(
            math.prod(shape_of(each, sizes)) * (8 if each.element.bits == 1 else each.element.bits) / 8
            for each in tensors
            if not isinstance(each, ScalarType)
        )
        return Work(tuple(matmuls), moved)

    def least_seconds(self, gpu: Gpu) -> tuple[float, str]:
        """The roofline's time, and what sets it."""
        return max(
            (sum(count / gpu.operations_a_second(each) for count, each in self.matmuls), "the tensor cores"),
            (self.bytes / gpu.bytes_a_second, "memory"),
        )

"""The least work that a call needs, and the most that a GPU can do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..dialects import epi
from ..dialects.numpy_arguments import shape_of
from ..dialects.types import ScalarType, type_of
from ..runtime import device

_OPERATIONS_A_CYCLE = 4096
"""Dense 16-bit multiplications and additions by one Hopper SM."""


@dataclass(frozen=True)
class Gpu:
    """The peaks are nominal: for 16-bit operands at the highest clock, and of the memory bus."""

    name: str
    arch: str
    operations_a_second: float
    bytes_a_second: float

    @staticmethod
    def of(index: int) -> "Gpu":
        names = ("MULTIPROCESSOR_COUNT", "CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
        count, kilohertz, memory_kilohertz, bits = (device.device_attribute(index, name) for name in names)
        peaks = count * kilohertz * 1e3 * _OPERATIONS_A_CYCLE, 2 * memory_kilohertz * 1e3 * bits / 8
        return Gpu(device.device_name(index), device.device_arch(index), *peaks)


@dataclass(frozen=True)
class Work:
    """`operations` are the products' alone. `bytes` count each argument and each result once."""

    operations: int
    operations_at_16_bits: float
    bytes: float

    @staticmethod
    def of(function: epi.FuncOp, sizes: Mapping[str, int]) -> "Work":
        products = []
        for op in function.body.ops:
            if isinstance(op, epi.ProductOp):
                left = type_of(op.operands[0])
                shape = shape_of(type_of(op.result), sizes)[op.cut == "k" :]  # such groups share out K
                products.append((2 * math.prod(shape) * left.shape[-1].evaluate(sizes), left.element.bits))
        tensors = [type_of(value) for value in (*function.body.args, *function.returned)]
        moved = sum(
            math.prod(shape_of(each, sizes)) * (8 if each.element.bits == 1 else each.element.bits) / 8
            for each in tensors
            if not isinstance(each, ScalarType)
        )
        weighted = sum(count * max(bits, 8) / 16 for count, bits in products)
        return Work(sum(count for count, _ in products), weighted, moved)

    def least_seconds(self, gpu: Gpu) -> tuple[float, str]:
        """The roofline's time, and what sets it."""
        return max(
            (self.operations_at_16_bits / gpu.operations_a_second, "the tensor cores"),
            (self.bytes / gpu.bytes_a_second, "memory"),
        )

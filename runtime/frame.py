"""The memory that one call shares with the native entry."""

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import c_int64, c_uint8, c_uint64
from typing import Any

from . import dlpack, scalars
from .elements import BY_DTYPE, STORAGE
from .native import ABSENT, CPU, CUDA, CUDA_MANAGED, Call, Exchange, Library, Tensor, Wanted


class Frame:
    """Kernels reuse their frames, so that a call builds as little as it can.

    `held` keeps alive what the descriptions point to, until the call ends.
    """

    def __init__(self, library: Library) -> None:
        signature = library.signature
        self.name = signature.name
        self.parameters = signature.arguments + signature.results
        self.first_result = len(signature.arguments)
        count = len(self.parameters)
        self.tensors = (Tensor * count)()
        self.copied = (c_uint8 * count)()
        self._shapes = (c_int64 * sum(result.rank or 0 for result in signature.results))()
        self.call = Call(tensors=self.tensors, count=count, result_shapes=self._shapes, copied=self.copied)
        self._names, self._sizes = signature.sizes, (c_int64 * len(signature.sizes))()
        self.call.sizes = self._sizes
        self.call_pointer = ctypes.byref(self.call)
        self.held: list[object] = []

        handles = (c_uint64 * count)()
        self.handles = memoryview(handles).cast("B").cast("Q")
        self.exchange = Exchange(call=ctypes.pointer(self.call), handles=handles)
        self.exchange_pointer = ctypes.byref(self.exchange)
        self.describe_handles = library.describer(self.tensors)

        self._scalars = {
            index: self._scalar_slot(parameter.element)
            for index, parameter in enumerate(self.parameters)
            if parameter.rank is None
        }

    @staticmethod
    def _scalar_slot(element: str) -> tuple[Tensor, Any]:
        storage, memory = STORAGE[element], ctypes.create_string_buffer(8)
        return Tensor(ctypes.addressof(memory), CPU, 0, 0, storage.code, storage.bits, 1), memory

    def refusal(self, index: int, needs: str, got: str) -> str:
        return f"@{self.name}: {self.parameters[index].label} needs {needs}, got {got}"

    def is_given_result(self, index: int, value: object) -> bool:
        """Whether `value` came in `out`, and was not allocated by this call."""
        return index >= self.first_result and not any(value is each for each in self.held)

    def set_absent(self, index: int) -> None:
        self.tensors[index].rank = ABSENT

    def set_scalar(self, index: int, value: object) -> None:
        self.tensors[index], memory = self._scalars[index]
        element = self.parameters[index].element
        try:
            memory.raw = scalars.encode(value, element)
        except TypeError:
            raise TypeError(
                self.refusal(index, f"a number of type {element}", type(value).__name__)
            ) from None
        except OverflowError:
            raise ValueError(self.refusal(index, f"a number in the range of {element}", str(value))) from None

    def set_tensor(
        self,
        index: int,
        address: int,
        device: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int] | None,
    ) -> None:
        """Describes memory on a CUDA device, or on the CPU for device -1. No strides means row-major."""
        storage = BY_DTYPE.get(dtype)
        if storage is None:
            raise TypeError(self.refusal(index, self.parameters[index].type, f"elements of {dtype}"))
        rank = len(shape)
        words = (c_int64 * (2 * rank))(*shape, *(strides or ()))
        self.held.append(words)
        start = ctypes.addressof(words)
        self.tensors[index] = Tensor(
            *(address, CUDA if device >= 0 else CPU, device, rank, storage.code, storage.bits, 1),
            *(start, start + 8 * rank if strides else None),
        )

    def set_dlpack(self, index: int, value: Any) -> None:
        if not hasattr(value, "__dlpack__"):
            raise TypeError(self.refusal(index, self.parameters[index].type, type(value).__name__))
        device_type, _ = value.__dlpack_device__()
        if device_type not in (CUDA, CUDA_MANAGED):
            self.tensors[index] = Tensor(device_type=device_type)  # the entry words the refusal
            return
        capsule = dlpack.request(value, self.call.stream)
        self.held.append(capsule)
        self.tensors[index], read_only = dlpack.contents(capsule)
        if read_only and self.is_given_result(index, value):
            raise ValueError(self.refusal(index, "a tensor that can be written", "a read-only one"))

    def wanted(self) -> Wanted:
        """Once the entry has asked for another variant."""
        return Wanted(dict(zip(self._names, self._sizes, strict=True)), self.call.layouts)

    def result_shapes(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Each result's index and shape, once the entry has reported them."""
        start = 0
        for index in range(self.first_result, len(self.parameters)):
            end = start + (self.parameters[index].rank or 0)
            yield index, tuple(self._shapes[start:end])
            start = end

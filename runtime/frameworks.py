"""What a call needs from the caller's framework: its tensors' layouts, its stream and its allocator.

A framework is only ever looked up among the modules that the caller has imported.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import dlpack
from .device import DeviceArray, StreamMemory
from .elements import numpy_dtype
from .frame import Frame
from .native import Describers, Library
from .quick_call import QuickCall

_TENSOR_INSET = object.__basicsize__
"""Where a PyTorch tensor's Python object holds its `at::Tensor`: straight after the object's header."""


class Framework:
    """Any DLPack producer. The stream is the default one, and results are `DeviceArray`s."""

    waits = False
    """Whether a call returns only once its kernels have finished."""

    def describe_call(self, frame: Frame, values: Sequence[Any], stream: int | None) -> None:
        """Fills the frame with the arguments, the results and the stream."""
        frame.call.stream = self.current_stream(values) if stream is None else stream
        for index, value in enumerate(values):
            describe_value(frame, index, value)

    def describe(self, frame: Frame, index: int, tensor: Any) -> None:
        frame.set_dlpack(index, tensor)

    def current_stream(self, values: Sequence[Any]) -> int:
        return 0

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        return DeviceArray(shape, dtype, device)

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        """An owner and an address. The owner is dropped as soon as the kernels are queued on `stream`."""
        memory = StreamMemory(size, device, stream)
        return memory, memory.address

    def quick_call(self, library: Library, warn: Callable[[bytes], None]) -> QuickCall | None:
        """A way to make the usual calls without running Python, if there is one."""
        return None


class _Own(Framework):
    def describe(self, frame: Frame, index: int, tensor: DeviceArray) -> None:
        if tensor.is_lost():
            raise ValueError(frame.refusal(index, "memory", "an array whose context was reset or destroyed"))
        frame.set_tensor(index, tensor.address, tensor.device, tensor.dtype, tensor.shape, None)
        if index >= frame.first_result:
            tensor.stream = frame.call.stream


class _Torch(Framework):
    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def _check(self, frame: Frame, index: int, tensor: Any) -> None:
        if tensor.is_neg():
            raise ValueError(frame.refusal(index, "resolve_neg() first", "a lazily negated view"))
        if tensor.requires_grad and self._torch.is_grad_enabled():
            needs = "torch.no_grad() or detach(), because kernels are not differentiated"
            raise ValueError(frame.refusal(index, needs, "a tensor that requires grad"))

    def _check_storage(self, frame: Frame, index: int, tensor: Any) -> None:
        """For a tensor that the frame describes. A view outlives a storage that is freed or shrunk."""
        if not tensor.numel():
            return
        size, offset = tensor.element_size(), tensor.storage_offset()
        if (frame.tensors[index].data or 0) == offset * size:
            got = (
                f"a {type(tensor).__name__} with none: its storage was freed, or it stands for another tensor"
            )
            raise ValueError(frame.refusal(index, "memory of its own", got))
        last = offset + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        if (needed := (last + 1) * size) > (held := tensor.untyped_storage().nbytes()):
            raise ValueError(frame.refusal(index, f"a storage of {needed} bytes", f"one of {held}"))

    @staticmethod
    def _unshared(frame: Frame, index: int, error: Exception) -> TypeError:
        got = f"one that PyTorch cannot share ({str(error).partition(chr(10))[0]})"
        return TypeError(frame.refusal(index, "a dense tensor in memory", got))

    def describe(self, frame: Frame, index: int, tensor: Any) -> None:
        self._check(frame, index, tensor)
        if tensor.layout != self._torch.strided:
            raise TypeError(frame.refusal(index, "a dense tensor in memory", str(tensor.layout)))
        dtype = str(tensor.dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8")
        device = tensor.get_device() if tensor.is_cuda else -1
        try:
            frame.set_tensor(index, tensor.data_ptr(), device, dtype, tensor.shape, tensor.stride())
        except RuntimeError as error:
            raise self._unshared(frame, index, error) from None
        self._check_storage(frame, index, tensor)

    def current_stream(self, values: Sequence[Any]) -> int:
        first = next(value for value in values if isinstance(value, self._torch.Tensor))
        return self._torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else 0

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        """PyTorch reuses memory only on the stream that was current at its allocation."""
        torch, cuda = self._torch, self._torch.cuda
        if stream == torch._C._cuda_getCurrentRawStream(device):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        used = cuda.default_stream(device) if stream in (0, 1) else cuda.ExternalStream(stream, device)
        with cuda.stream(used):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        memory = self.allocate((size,), "uint8", device, stream)
        return memory, memory.data_ptr()


class _ExchangingTorch(_Torch):
    """A PyTorch that describes its tensors from C."""

    def __init__(self, torch: Any, table: int) -> None:
        """The storage is read by PyTorch's stable C functions, whose handle points to an `at::Tensor`."""
        super().__init__(torch)
        library = ctypes.CDLL(torch._C.__file__)
        readers = library.aoti_torch_get_storage_size, library.aoti_torch_get_storage_offset
        self._describers = Describers(
            (ctypes.c_uint64 * 7).from_address(table),
            _TENSOR_INSET,
            *(ctypes.cast(reader, ctypes.c_void_p) for reader in readers),
        )
        self._address, self._tensor = ctypes.addressof(self._describers), torch.Tensor

    def describe_call(self, frame: Frame, values: Sequence[Any], stream: int | None) -> None:
        handles, tensor, others, index = frame.handles, self._tensor, (), 0
        for value in values:
            if isinstance(value, tensor):
                if value.requires_grad or value.is_neg():
                    self._check(frame, index, value)
                handles[index] = id(value)
            else:
                handles[index] = 0
                others += (index,)
            index += 1  # noqa: SIM113
        frame.exchange.framework = self._address
        try:
            doubtful = frame.describe_handles(frame.exchange_pointer)
        except (RuntimeError, BufferError) as error:
            raise self._unshared(frame, frame.exchange.position, error) from None
        if doubtful:
            for index, value in enumerate(values):
                if index not in others:
                    self._check_storage(frame, index, value)
        if stream is not None:
            frame.call.stream = stream
        for index in others:
            describe_value(frame, index, values[index])

    def quick_call(self, library: Library, warn: Callable[[bytes], None]) -> QuickCall | None:
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()  # which guards its state
        return (
            QuickCall(library, self._torch, self._address, warn) if has_gil and library.revision > 1 else None
        )


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _CuPy(Framework):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def describe(self, frame: Frame, index: int, tensor: Any) -> None:
        if any(stride % tensor.itemsize for stride in tensor.strides):
            raise ValueError(frame.refusal(index, "strides of whole elements", f"{tensor.strides} bytes"))
        strides = [stride // tensor.itemsize for stride in tensor.strides]
        frame.set_tensor(index, tensor.data.ptr, tensor.device.id, tensor.dtype.name, tensor.shape, strides)

    def current_stream(self, values: Sequence[Any]) -> int:
        first = next(value for value in values if isinstance(value, self._cupy.ndarray))
        return self._cupy.cuda.get_current_stream(first.device.id).ptr

    def _using(self, stream: int) -> contextlib.AbstractContextManager[object]:
        cuda = self._cupy.cuda
        if stream == cuda.get_current_stream().ptr:
            return contextlib.nullcontext()
        if hasattr(cuda.Stream, "from_external"):  # replaces ExternalStream in CuPy 14
            return cuda.Stream.from_external(_ForeignStream(stream))
        return cuda.ExternalStream(stream)

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        """CuPy, too, keeps a pool for each stream. Setting a device would leave a green context."""
        cuda = self._cupy.cuda
        chosen = contextlib.nullcontext() if cuda.runtime.getDevice() == device else cuda.Device(device)
        with chosen, self._using(stream):
            return self._cupy.empty(shape, numpy_dtype(dtype))

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        memory = self.allocate((size,), "uint8", device, stream)
        return memory, memory.data.ptr


class _Jax(Framework):
    """JAX shares no stream, so the call waits for its kernels before JAX can read or reuse the memory."""

    waits = True

    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def describe(self, frame: Frame, index: int, tensor: Any) -> None:
        if isinstance(tensor, self._jax.core.Tracer):
            raise TypeError(frame.refusal(index, "a concrete array", "a tracer of jit, grad or vmap"))
        if frame.is_given_result(index, tensor):
            raise TypeError(frame.refusal(index, "a tensor that can be written", "an immutable JAX array"))
        # DLPack would make it ready on the default stream of JAX's context, which the call's need not be.
        frame.set_dlpack(index, tensor.block_until_ready())

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        jax = self._jax
        if dtype == "int64" and not jax.config.jax_enable_x64:
            raise TypeError("a result of i64 needs JAX's jax_enable_x64, or a tensor in out=")
        target = next(gpu for gpu in jax.local_devices(backend="gpu") if gpu.local_hardware_id == device)
        # A scalar is computed from a vector, because JAX would keep a constant's value on the host.
        return jax.numpy.zeros(shape or (1,), numpy_dtype(dtype), device=target).reshape(shape)

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        memory = self.allocate((size,), "uint8", device, stream).block_until_ready()
        return memory, memory.unsafe_buffer_pointer()


def _torch_framework(torch: Any, sample: Any) -> Framework:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    table = 0 if capsule is None else dlpack.capsule_address(capsule)
    known_version = table and ctypes.c_uint32.from_address(table).value == 1
    with torch._C.DisableTorchFunction():
        known_layout = ctypes.c_void_p.from_address(id(sample) + _TENSOR_INSET).value == sample._cdata
    return _ExchangingTorch(torch, table) if known_version and known_layout else _Torch(torch)


_ADAPTERS = (
    ("torch", "Tensor", _torch_framework),
    ("cupy", "ndarray", lambda cupy, _: _CuPy(cupy)),
    ("jax", "Array", lambda jax, _: _Jax(jax)),
)
FRAMEWORKS: dict[type, Framework] = {DeviceArray: _Own()}


def framework_of(value: object) -> Framework:
    if type(value) not in FRAMEWORKS:
        FRAMEWORKS[type(value)] = _identify(value)
    return FRAMEWORKS[type(value)]


def _identify(value: object) -> Framework:
    for name, array_type, adapter in _ADAPTERS:
        module = sys.modules.get(name)
        if module is not None and isinstance(value, getattr(module, array_type)):
            return adapter(module, value)
    return Framework()


def describe_value(frame: Frame, index: int, value: object) -> None:
    if frame.parameters[index].rank is None:
        frame.set_scalar(index, value)
    elif value is None and index >= frame.first_result:
        frame.set_absent(index)
    else:
        framework_of(value).describe(frame, index, value)

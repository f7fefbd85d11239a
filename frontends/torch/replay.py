"""Records what a function of tensors queues, and queues that again in place of its later calls.

It is for a function that slices its tensors and calls many small programs, and so takes the host longer than
their launches do. Unlike a CUDA graph, a recording holds no tensor and fixes no address.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ...runtime.prepared import ALIGNMENT, Placed, PreparedCalls
from . import private
from .devices import is_on_current_gpu
from .ops import FusedProgram

_MOST_SIGNATURES = 256
_ALLOCATIONS = "aten::empty", "aten::new_empty", "aten::empty_like", "aten::empty_strided"
_Function = TypeVar("_Function", bound=Callable[..., list[Tensor]])


@dataclass(frozen=True)
class _View:
    """Of a *base*, which is an argument or a tensor that the function made. `offset` counts elements."""

    base: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Operator(NamedTuple):
    """A call of one of PyTorch's operators, or of the interpreter. `base` is that of a new result."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    base: int | None


class _Launch(NamedTuple):
    program: FusedProgram
    values: list[Any]  # its arguments and then its results


class _Recorder(private.DispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.bases, self.allocated = list(arguments), list[int]()
        self.steps: list[_Operator | _Launch] = []
        self._numbers = {each.untyped_storage(): number for number, each in enumerate(arguments)}
        self.is_complete = len(self._numbers) == len(arguments)  # a view of shared memory has no one base

    def _add(self, tensor: Tensor) -> int:
        self._numbers[tensor.untyped_storage()] = len(self.bases)
        self.bases.append(tensor)
        return len(self.bases) - 1

    def _view(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        number = self._numbers.get(value.untyped_storage())
        if number is None or self.bases[number].dtype != value.dtype:
            self.is_complete = False
            return None
        offset = int(value.storage_offset() - self.bases[number].storage_offset())
        return _View(number, offset, tuple(value.shape), value.stride())

    def views(self, values: Any) -> Any:
        return map_aggregate(values, self._view)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, list | tuple) else [result]
        if func.namespace != "aten" or not all(isinstance(each, Tensor) for each in results):
            self.is_complete = False  # a collective, or a value that the host reads
            return result
        new = [each for each in results if each.untyped_storage() not in self._numbers]
        if func._schema.name in _ALLOCATIONS:
            self.allocated.append(self._add(new[0]))
        elif new or func._schema.is_mutable:
            self.is_complete &= len(results) == 1
            given = self.views(args), self.views(kwargs or {})
            self.steps.append(_Operator(func, *given, self._add(new[0]) if new else None))
        return result

    def call(
        self, program: FusedProgram, tensors: list[Tensor], numbers: list[Any], out: list[Tensor] | None
    ) -> list[Tensor]:
        with private.apart():
            results = program(tensors, numbers, out)
        self.allocated += [] if out else map(self._add, results)
        given = self.views((tensors, numbers, results))
        is_kernel = not program.options.interpreter
        self.steps.append(
            _Launch(program, [*itertools.chain(*given)]) if is_kernel else _Operator(program, given, {}, None)
        )
        return results


class _Replay:
    """The bases that only kernels use lie in one allocation, which ends with the kernels' workspace."""

    def __init__(self, recorder: _Recorder, results: Sequence[_View]) -> None:
        bases, own = recorder.bases, set[int]()
        seen_by_torch: Any = results, [each for each in recorder.steps if isinstance(each, _Operator)]
        map_aggregate(seen_by_torch, lambda each: isinstance(each, _View) and own.add(each.base))
        self._results, self._count, self._device = results, len(bases), bases[0].get_device()
        self._own = [
            (number, tuple(bases[number].shape), bases[number].stride(), bases[number].dtype)
            for number in recorder.allocated
            if number in own
        ]
        self._starts, self._workspace = dict[int, int](), 0
        for number in (each for each in recorder.allocated if each not in own):
            self._starts[number] = self._workspace
            self._workspace += -(-bases[number].untyped_storage().nbytes() // ALIGNMENT) * ALIGNMENT
        self._steps = list(self._joined(recorder.steps, bases))
        prepared = (each for each in self._steps if isinstance(each, PreparedCalls))
        self._bytes = self._workspace + max((each.workspace_bytes for each in prepared), default=0)

    def _joined(
        self, steps: Sequence[_Operator | _Launch], bases: Sequence[Tensor]
    ) -> Iterator[_Operator | PreparedCalls]:
        def placed(value: Any) -> Any:
            if not isinstance(value, _View):
                return value
            base = bases[value.base]
            dtype = str(base.dtype).removeprefix("torch.")
            return Placed(value.base, value.offset * base.element_size(), dtype, value.shape, value.strides)

        for kind, alike in itertools.groupby(steps, type):
            if kind is _Operator:
                yield from cast(Iterator[_Operator], alike)
                continue
            launches = cast(Iterator[_Launch], alike)
            calls = [(p.build([], bases[0].device), list(map(placed, values))) for p, values in launches]
            yield PreparedCalls(calls, [each.data_ptr() for each in bases], self._device)

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        bases: list[Any] = arguments + [None] * (self._count - len(arguments))
        empty = private.empty_on_current_gpu if self._device >= 0 else private.empty_on_cpu
        for number, *layout in self._own:
            bases[number] = empty(*layout)
        addresses = [0 if each is None else each.data_ptr() for each in bases]
        shared = empty((self._bytes,), (1,), torch.uint8)
        start = shared.data_ptr()
        for number, offset in self._starts.items():
            addresses[number] = start + offset

        def tensor(value: Any) -> Any:
            if type(value) is not _View:
                return value
            return private.reinterpret(bases[value.base], value.shape, value.strides, value.offset)

        for step in self._steps:
            if isinstance(step, PreparedCalls):
                step(addresses, start + self._workspace, private.current_stream(self._device))
                continue
            result = step.function(*map_aggregate(step.args, tensor), **map_aggregate(step.kwargs, tensor))
            if step.base is not None:
                bases[step.base], addresses[step.base] = result, result.data_ptr()
        return list(map(tensor, self._results))


_thread = threading.local()


def call(
    program: FusedProgram, tensors: list[Tensor], numbers: list[Any], out: list[Tensor] | None
) -> list[Tensor]:
    """How a `replayed` function calls a program."""
    recorder = getattr(_thread, "recorder", None)
    return recorder.call(program, tensors, numbers, out) if recorder else program(tensors, numbers, out)


def _layout(tensor: Tensor) -> Hashable:
    """A freed storage has the address 0, and gets the error of a call that is not replayed."""
    address, device = tensor.data_ptr(), tensor.get_device()
    return tensor.shape, tensor.stride(), tensor.dtype, device, device < 0 or address % ALIGNMENT, not address


@dataclass
class _History:
    calls: int = 0
    replay: _Replay | None = None


@functools.lru_cache(_MOST_SIGNATURES)
def _history(signature: Hashable) -> _History:
    return _History()


def _recorded(
    function: Callable[..., list[Tensor]], args: Sequence[Any], tensors: Sequence[Tensor]
) -> tuple[list[Tensor], _Replay | None]:
    _thread.recorder = recorder = _Recorder(tensors)
    try:
        with recorder:
            results = function(*args)
    finally:
        _thread.recorder = None
    views = recorder.views(results)
    return results, _Replay(recorder, views) if recorder.is_complete else None


def replayed(function: _Function) -> _Function:
    """The arguments are tensors, constants and lists of those, and all that it queues must follow from them.

    The second call with the same constants and layouts is recorded, so sizes that come once cost little.
    """

    @functools.wraps(function)
    def wrapper(*args: Any) -> list[Tensor]:
        flat = [each for arg in args for each in (arg if isinstance(arg, list) else (arg,))]
        tensors = [each for each in flat if isinstance(each, Tensor)]
        if tensors[0].is_cuda and not is_on_current_gpu(tensors[0]):
            return function(*args)
        history = _history((function, *[_layout(x) if isinstance(x, Tensor) else x for x in flat]))
        if history.replay:
            return history.replay(tensors)
        history.calls += 1
        if history.calls != 2:
            return function(*args)
        results, history.replay = _recorded(function, args, tensors)
        return results

    return cast(_Function, wrapper)

"""A compiled program: its variants, and the call."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import gpus, saved
from .device import synchronize
from .elements import STORAGE
from .frame import Frame
from .frameworks import FRAMEWORKS, Framework, describe_value, framework_of
from .native import (
    ERRORS,
    NEED_RESULTS,
    NEED_WORKSPACE,
    NO_VARIANT,
    OTHER_VARIANT,
    RANK,
    TYPE_ERROR,
    VALUE_ERROR,
    Library,
    Signature,
    Wanted,
    load_library,
)
from .quick_call import QuickCall
from .streams import stream_handle
from .untested import warn_if_untested

_PICKLE_VERSION = 1
_SEQUENCES = (tuple, list)
_REMEDY = "build it on this machine with no architecture named, or add this GPU's with arch= or --arch"

_MOST_CHOICES = 1 << 16
"""How many calls' variants a kernel remembers. It chooses the same ones again after forgetting."""

Builder = Callable[[int, Wanted | None], Library | None]
"""Gives the variant for a call, or else the general one, for GPUs of a compute capability.

It gives None if the kernel is not for those GPUs.
"""


class SlowPathWarning(UserWarning):
    """A tensor's layout makes a call copy it."""


class Kernel:
    """Made by `fgc.compiler.compile` and `fgc.runtime.load`. Any thread may call it, on any stream."""

    def __init__(
        self,
        libraries: Sequence[Library],
        build: Builder | None = None,
        choices: Mapping[int, Sequence[int]] = {},
    ) -> None:
        """`build` makes the variant that a call wants. Without it the best of `libraries` serves.

        `choices` has, for some places in `libraries`, the `wanted` of calls that are to take that one.
        """
        self._libraries = dict.fromkeys(libraries)
        self._build = build
        self._building = threading.Lock()
        self._choices = {
            (libraries[place].capability, wanted): libraries[place]
            for place, calls in choices.items()
            for wanted in calls
        }
        self._last = libraries[0], NO_VARIANT  # a library, and the `wanted` of the calls that it serves
        self._capabilities: dict[int, int] = {}  # by device
        self._quick_call: QuickCall | None = None
        self._quick: Callable[[Any, Any], Any] = lambda args, out: None
        self._signature = signature = libraries[0].signature
        self._argument_count = len(signature.arguments)
        self._absent = (None,) * len(signature.results)
        self._single = len(signature.results) == 1
        self._first_tensor = signature.first_tensor
        self._frames: list[Frame] = []
        self._warn = _CopyWarnings(signature)

    @property
    def launches(self) -> int:
        """How many GPU kernels a call runs on the kind of GPU last used, apart from copies and zero fills."""
        return self._last[0].launches

    @property
    def targets(self) -> dict[str, str | None]:
        """Each architecture that the kernel holds, with its backend."""
        return {each.arch: each.backend for each in self._held()}

    def _held(self) -> list[Library]:
        return sorted(list(self._libraries), key=lambda library: library.capability)

    def __call__(self, *args: Any, out: Any = None, stream: Any = None) -> Any:
        """Queues the program on `stream`, or on the current one, and returns its result or results.

        `out` holds tensors to write into, in the form of the results. Entries of None are allocated.
        """
        if stream is None and (results := self._quick(args, out)) is not None:
            return results
        if len(args) != self._argument_count:
            raise self._wrong_count("arguments", self._signature.arguments, len(args))
        if self._single and not isinstance(out, _SEQUENCES):
            values = args + (out,)  # noqa: RUF005 (faster than unpacking)
        else:
            values = args + (self._absent if out is None else self._listed(out))
        first = values[self._first_tensor]
        framework = FRAMEWORKS.get(type(first)) or framework_of(first)
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()

        framework.describe_call(frame, values, stream if stream is None else stream_handle(stream))
        call = frame.call
        library, call.variant = self._last
        status = library.run(frame.call_pointer)
        if status:
            values = self._continue(frame, framework, library, status, list(values))
        if framework.waits:
            synchronize(call.device, call.stream)
        if call.copies:
            self._warn(bytes(frame.copied))
        frame.held.clear()
        self._frames.append(frame)
        return values[-1] if self._single else values[self._argument_count :]

    def _new_frame(self) -> Frame:
        return Frame(self._last[0])

    def _variant_for(self, frame: Frame) -> Library | None:
        """Readies a frame for its variant, and finds its workspace. None if there is nothing to launch."""
        call, library = frame.call, self._last[0]
        call.variant = NO_VARIANT
        if (status := library.run(frame.call_pointer)) in ERRORS:
            raise ERRORS[status](call.message.decode())
        if not status:
            return None
        library, call.variant = self._serving(frame, self._capability(library, call.device)), RANK
        library.run(frame.call_pointer)
        call.variant = call.wanted
        return library

    def _continue(
        self, frame: Frame, framework: Framework, library: Library, status: int, values: list[Any]
    ) -> tuple[Any, ...]:
        """Supplies what the entry asks for, until it launches."""
        call = frame.call
        while status:
            if status == NEED_RESULTS:
                self._allocate_results(frame, framework, values)
            elif status in (TYPE_ERROR, VALUE_ERROR):
                raise ERRORS[status](call.message.decode())
            elif (capability := self._capability(library, call.device)) != library.capability:
                library, call.variant = self._entry_on(capability, call.device), NO_VARIANT
            elif status == OTHER_VARIANT:
                library = self._serving(frame, capability)
                warn_if_untested(library.arch)
                self._last, call.variant = (library, call.wanted), call.wanted
                self._teach_quick_call(framework, library, call.wanted, call.device)
            elif status == NEED_WORKSPACE:
                call.workspace_bytes = size = call.workspace_needed
                owner, call.workspace = framework.workspace(size, call.device, call.stream)
                frame.held.append(owner)
            else:
                raise ERRORS[status](call.message.decode())
            status = library.run(frame.call_pointer)
        call.workspace = call.workspace_bytes = 0
        return tuple(values)

    @staticmethod
    def _allocate_results(frame: Frame, framework: Framework, values: list[Any]) -> None:
        for index, shape in frame.result_shapes():
            if values[index] is None:
                dtype = STORAGE[frame.parameters[index].element].dtype
                values[index] = framework.allocate(shape, dtype, frame.call.device, frame.call.stream)
                frame.held.append(values[index])
                describe_value(frame, index, values[index])

    def _capability(self, library: Library, device: int) -> int:
        """Where the driver cannot tell, the library's own, so that its launch reports the fault."""
        if device not in self._capabilities:
            if not (found := library.capability_of(device)):
                return library.capability
            self._capabilities[device] = found
        return self._capabilities[device]

    def _entry_on(self, capability: int, device: int) -> Library:
        """Where a call on another kind of GPU starts."""
        if held := self._held_for(capability):
            return held[0]
        with self._building:
            library = self._build and self._build(capability, None)
        if not library:
            raise self._wrong_gpu(f"device {device}, which is sm_{capability}")
        self._libraries[library] = None
        return library

    def _held_for(self, capability: int) -> list[Library]:
        return [library for library in list(self._libraries) if library.capability == capability]

    def _wrong_gpu(self, got: str) -> RuntimeError:
        needs = " or ".join(self.targets)
        return RuntimeError(f"@{self._signature.name}: the kernel needs an {needs} GPU, got {got}: {_REMEDY}")

    def _serving(self, frame: Frame, capability: int) -> Library:
        key = capability, frame.call.wanted
        if library := self._choices.get(key):
            return library
        if self._build:
            with self._building:
                library = self._choices.get(key) or self._built_for(capability, frame)
        library = library or _best(self._held_for(capability), frame)
        if len(self._choices) >= _MOST_CHOICES:
            self._choices.clear()
            if self._quick_call:
                self._quick_call.forget()
        self._libraries[library], self._choices[key] = None, library
        return library

    def _built_for(self, capability: int, frame: Frame) -> Library | None:
        return self._build(capability, frame.wanted()) if self._build else None

    def _teach_quick_call(self, framework: Framework, library: Library, wanted: int, device: int) -> None:
        if self._quick_call is None and (made := framework.quick_call(library, self._warn)):
            self._quick_call, self._quick = made, made.function
        if self._quick_call:
            self._quick_call.remember(wanted, device, library)

    def _listed(self, out: Any) -> tuple[Any, ...]:
        given = tuple(out) if isinstance(out, _SEQUENCES) else (out,)
        if len(given) != len(self._absent):
            raise self._wrong_count("entries in out", self._signature.results, len(given))
        return given

    def _wrong_count(self, what: str, parameters: Sequence[Any], got: int) -> TypeError:
        types = ", ".join(parameter.type for parameter in parameters)
        return TypeError(
            f"@{self._signature.name}: the call needs {len(parameters)} {what} ({types}), got {got}"
        )

    def _contents(self) -> tuple[list[Library], dict[int, list[int]]]:
        """Every variant built so far, and the `choices` with which calls will take the same ones again."""
        made, libraries = list(self._choices.items()), self._held()
        choices: dict[int, list[int]] = {}
        for (_, wanted), library in made:
            choices.setdefault(libraries.index(library), []).append(wanted)
        return libraries, choices

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes every variant built so far. Replaces a saved kernel, and nothing else."""
        saved.write(Path(directory), *self._contents())

    def __getstate__(self) -> dict[str, Any]:
        """What `copy` and `pickle` take: every variant built so far, and what builds the others."""
        libraries, choices = self._contents()
        state = {
            "libraries": [each.image for each in libraries],
            "last": self._last[0].image,
            "choices": choices,
        }
        return {"version": _PICKLE_VERSION, **state, "build": self._build}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved.check_version("the pickled kernel", state.get("version"), _PICKLE_VERSION)
        Kernel.__init__(self, list(map(load_library, state["libraries"])), state["build"], state["choices"])
        self._last = load_library(state["last"]), NO_VARIANT

    def __repr__(self) -> str:
        signature = self._signature
        arguments, results = (
            ", ".join(p.type for p in ps) for ps in (signature.arguments, signature.results)
        )
        return f"<Kernel @{signature.name}({arguments}) -> {results}>"


def _best(libraries: Sequence[Library], frame: Frame) -> Library:
    """For the call in the frame, by each variant's own estimate."""
    if libraries[0].revision == 1:
        from .older_entry import nearest

        return nearest(libraries, frame.call.wanted)

    def rank(library: Library) -> float:
        frame.call.variant = RANK
        return frame.call.rank if library.run(frame.call_pointer) == OTHER_VARIANT else math.inf

    return min(libraries, key=rank)


class _CopyWarnings:
    """Warns once for each tensor. It holds no kernel, so that a kernel is in no cycle of references."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._warned = signature, set[int]()

    def __call__(self, copied: bytes) -> None:
        signature = self._signature
        for index, parameter in enumerate(signature.arguments + signature.results):
            if copied[index] and index not in self._warned:
                self._warned.add(index)
                warnings.warn(
                    f"@{signature.name}: {parameter.label} is copied at each call with this "
                    "layout. The fast path needs the expected axis contiguous, and an address, strides "
                    "and written rows that are multiples of 16 bytes.",
                    SlowPathWarning,
                    stacklevel=3,
                )


def load(directory: str | os.PathLike[str]) -> Kernel:
    """A kernel that `Kernel.save` wrote. It holds native code, so load only what you trust.

    Raises RuntimeError if the process has started CUDA, and none of its GPUs can run the kernel.
    """
    (libraries, choices), found = saved.read(Path(directory)), gpus.capabilities(ask_another=False)
    kernel = Kernel(libraries, choices=choices)
    if found and not any(library.capability in found for library in libraries):
        raise kernel._wrong_gpu(f"a machine with {' and '.join(f'sm_{each}' for each in sorted(set(found)))}")
    return kernel

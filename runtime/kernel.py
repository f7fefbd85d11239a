"""A compiled program: its variants, and the call."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import gpus, saved
from .device import synchronize
from .elements import STORAGE
from .frame import Frame
from .frameworks import FRAMEWORKS, Framework, describe_value, framework_of
from .native import (
    ANY_VARIANT,
    ERRORS,
    NEED_RESULTS,
    NEED_WORKSPACE,
    OTHER_VARIANT,
    TYPE_ERROR,
    VALUE_ERROR,
    Library,
    layout_parts,
    load_library,
    variant_parts,
)
from .streams import stream_handle

_PICKLE_VERSION = 1
_SEQUENCES = (tuple, list)
_REMEDY = "build it on this machine with no architecture named, or add this GPU's with arch= or --arch"

Builder = Callable[[int, int], Library | None]
"""Makes a variant for GPUs of a compute capability, or gives None if the kernel is not for them."""


class SlowPathWarning(UserWarning):
    """A tensor's layout makes a call copy it."""


class Kernel:
    """Made by `fgc.compiler.compile` and `fgc.runtime.load`. Any thread may call it, on any stream."""

    def __init__(self, libraries: Sequence[Library], build: Builder | None = None) -> None:
        """`build` makes a variant that a call wants. Without it the nearest of `libraries` serves."""
        self._libraries = {(library.capability, library.variant): library for library in libraries}
        self._build = build
        self._building = threading.Lock()
        self._last = self._untried(libraries[0])  # a library, and the variant that it stands for
        self._last_on = {library.capability: self._untried(library) for library in reversed(libraries)}
        self._capabilities: dict[int, int] = {}  # by device
        self._signature = signature = libraries[0].signature
        self._argument_count = len(signature.arguments)
        self._absent = (None,) * len(signature.results)
        self._single = len(signature.results) == 1
        self._first_tensor = signature.first_tensor
        self._frames: list[Frame] = []
        self._warned: set[int] = set()

    @property
    def launches(self) -> int:
        """How many GPU kernels a call runs in the variant last used, apart from copies and zero fills."""
        return self._last[0].launches

    @property
    def targets(self) -> dict[str, str | None]:
        """Each architecture that the kernel holds, with its backend."""
        return {library.arch: library.backend for _, library in sorted(self._libraries.items())}

    def __call__(self, *args: Any, out: Any = None, stream: Any = None) -> Any:
        """Queues the program on `stream`, or on the current one, and returns its result or results.

        `out` holds tensors to write into, in the form of the results. Entries of None are allocated.
        """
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
            frame = Frame(self._last[0])

        framework.describe_call(frame, values, stream if stream is None else stream_handle(stream))
        call = frame.call
        library, call.variant = self._last
        status = library.run(frame.call_pointer)
        if status:
            values = self._continue(frame, framework, library, status, list(values))
        if framework.waits:
            synchronize(call.device, call.stream)
        if call.copies:
            self._warn(frame)
        frame.held.clear()
        self._frames.append(frame)
        return values[-1] if self._single else values[self._argument_count :]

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
                library, call.variant = self._last = self._entry_on(capability, call.device)
            elif status == OTHER_VARIANT:
                library, call.variant = self._serving(frame, capability), ANY_VARIANT
            elif status == NEED_WORKSPACE:
                call.workspace_bytes = size = call.workspace_needed
                owner, call.workspace = framework.workspace(size, call.device, call.stream)
                frame.held.append(owner)
            else:
                raise ERRORS[status](call.message.decode())
            status = library.run(frame.call_pointer)
        if call.variant == ANY_VARIANT:
            self._last = self._last_on[library.capability] = library, call.wanted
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

    @staticmethod
    def _untried(library: Library) -> tuple[Library, int]:
        return library, library.variant

    def _capability(self, library: Library, device: int) -> int:
        """Where the driver cannot tell, the library's own, so that its launch reports the fault."""
        if device not in self._capabilities:
            if not (found := library.capability_of(device)):
                return library.capability
            self._capabilities[device] = found
        return self._capabilities[device]

    def _entry_on(self, capability: int, device: int) -> tuple[Library, int]:
        """Where a call on another kind of GPU starts."""
        if capability not in self._last_on:
            library = self._built(capability, 0)
            if library is None:
                raise self._wrong_gpu(f"device {device}, which is sm_{capability}")
            self._last_on.setdefault(capability, self._untried(library))
        return self._last_on[capability]

    def _wrong_gpu(self, got: str) -> RuntimeError:
        needs = " or ".join(self.targets)
        return RuntimeError(f"@{self._signature.name}: the kernel needs an {needs} GPU, got {got}: {_REMEDY}")

    def _built(self, capability: int, variant: int) -> Library | None:
        key = capability, variant
        if key not in self._libraries and self._build is not None:
            with self._building:
                if key not in self._libraries and (library := self._build(*key)):
                    self._libraries[key] = library
        return self._libraries.get(key)

    def _serving(self, frame: Frame, capability: int) -> Library:
        wanted = frame.call.wanted
        if library := self._built(capability, wanted):
            return library
        existing = (variant for its_capability, variant in self._libraries if its_capability == capability)
        return self._libraries[capability, min(existing, key=_distance_to(wanted))]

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

    def _warn(self, frame: Frame) -> None:
        for index, copied in enumerate(frame.copied):
            if copied and index not in self._warned:
                self._warned.add(index)
                warnings.warn(
                    f"@{frame.name}: {frame.parameters[index].label} is copied at each call with this "
                    "layout. The fast path needs the expected axis contiguous, and an address, strides "
                    "and written rows that are multiples of 16 bytes.",
                    SlowPathWarning,
                    stacklevel=3,
                )

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes every variant built so far. Replaces a saved kernel, and nothing else."""
        saved.write(Path(directory), [library for _, library in sorted(self._libraries.items())])

    def __getstate__(self) -> dict[str, Any]:
        """What `copy` and `pickle` take: every variant built so far, and what builds the others."""
        last = self._last[0]
        images = [library.image for library in list(self._libraries.values())]
        return {"version": _PICKLE_VERSION, "libraries": images, "last": last.image, "build": self._build}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved.check_version("the pickled kernel", state.get("version"), _PICKLE_VERSION)
        Kernel.__init__(self, [load_library(image) for image in state["libraries"]], state["build"])
        self._last = self._untried(load_library(state["last"]))

    def __repr__(self) -> str:
        signature = self._signature
        arguments, results = (
            ", ".join(p.type for p in ps) for ps in (signature.arguments, signature.results)
        )
        return f"<Kernel @{signature.name}({arguments}) -> {results}>"


def _distance_to(wanted: int) -> Callable[[int], tuple[int, ...]]:
    """Prefers a variant that takes no aligned tensor for unaligned, then the wanted or the general size
    class, then the fewest transposing copies, then the wanted class, and then the fewest aligning copies.
    """
    size_class, layouts = variant_parts(wanted)
    transposed, unaligned = layout_parts(layouts)

    def distance(variant: int) -> tuple[int, ...]:
        its_class, its_layouts = variant_parts(variant)
        its_transposed, its_unaligned = layout_parts(its_layouts)
        return (
            (its_unaligned & ~unaligned).bit_count(),
            its_class not in (size_class, 0),
            (its_transposed ^ transposed).bit_count(),
            its_class != size_class,
            (unaligned & ~its_unaligned).bit_count(),
        )

    return distance


def load(directory: str | os.PathLike[str]) -> Kernel:
    """A kernel that `Kernel.save` wrote. It holds native code, so load only what you trust.

    Raises RuntimeError if the process has started CUDA, and none of its GPUs can run the kernel.
    """
    libraries, found = saved.read(Path(directory)), gpus.capabilities(ask_another=False)
    kernel = Kernel(libraries)
    if found and not any(library.capability in found for library in libraries):
        raise kernel._wrong_gpu(f"a machine with {' and '.join(f'sm_{each}' for each in sorted(set(found)))}")
    return kernel

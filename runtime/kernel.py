"""A compiled program: its variants, and the call."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import saved
from .device import synchronize
from .elements import STORAGE
from .frame import Frame
from .frameworks import FRAMEWORKS, Framework, describe_value, framework_of, stream_handle
from .native import (
    ANY_VARIANT,
    ERRORS,
    NEED_RESULTS,
    NEED_WORKSPACE,
    OTHER_VARIANT,
    Library,
    variant_parts,
)

_SEQUENCES = (tuple, list)


class SlowPathWarning(UserWarning):
    """A tensor's layout makes a call copy it."""


class Kernel:
    """Made by `fgc.compiler.compile` and `fgc.runtime.load`. Any thread may call it, on any stream."""

    def __init__(self, libraries: Sequence[Library], build: Callable[[int], Library] | None = None) -> None:
        """`build` makes a variant that a call wants. Without it the nearest of `libraries` serves."""
        self._libraries = {library.variant: library for library in libraries}
        self._build = build
        self._building = threading.Lock()
        self._last = libraries[0], libraries[0].variant  # a library, and the variant that it stands for
        self._signature = signature = libraries[0].signature
        self._argument_count = len(signature.arguments)
        self._absent = (None,) * len(signature.results)
        self._single = len(signature.results) == 1
        tensors = (i for i, p in enumerate(signature.arguments + signature.results) if p.rank is not None)
        self._first_tensor = next(tensors)
        self._frames: list[Frame] = []
        self._warned: set[int] = set()

    @property
    def launches(self) -> int:
        """How many GPU kernels a call runs in the variant last used, apart from copies and zero fills."""
        return self._last[0].launches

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
            elif status == OTHER_VARIANT:
                library, call.variant = self._serving(frame), ANY_VARIANT
            elif status == NEED_WORKSPACE:
                call.workspace_bytes = size = call.workspace_needed
                owner, call.workspace = framework.workspace(size, call.device, call.stream)
                frame.held.append(owner)
            else:
                raise ERRORS[status](call.message.decode())
            status = library.run(frame.call_pointer)
        if call.variant == ANY_VARIANT:
            self._last = library, call.wanted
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

    def _serving(self, frame: Frame) -> Library:
        wanted = frame.call.wanted
        if wanted not in self._libraries and self._build is not None:
            with self._building:
                if wanted not in self._libraries:
                    self._libraries[wanted] = self._build(wanted)
        return self._libraries.get(wanted) or self._libraries[min(self._libraries, key=_distance_to(wanted))]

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

    def __repr__(self) -> str:
        signature = self._signature
        arguments, results = (
            ", ".join(p.type for p in ps) for ps in (signature.arguments, signature.results)
        )
        return f"<Kernel @{signature.name}({arguments}) -> {results}>"


def _distance_to(wanted: int) -> Callable[[int], tuple[bool, int, bool]]:
    """Prefers the wanted or the general size class, then the fewest copies, then the wanted class."""
    size_class, flipped = variant_parts(wanted)

    def distance(variant: int) -> tuple[bool, int, bool]:
        its_class, its_flipped = variant_parts(variant)
        return its_class not in (size_class, 0), (its_flipped ^ flipped).bit_count(), its_class != size_class

    return distance


def load(directory: str | os.PathLike[str]) -> Kernel:
    """A kernel that `Kernel.save` wrote. It holds native code, so load only what you trust."""
    return Kernel(saved.read(Path(directory)))

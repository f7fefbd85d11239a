"""Checks and times candidates, and survives those that fail."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.core.types import type_of
from ...runtime.untested import warn_if_untested
from ..check import Mismatch, allowed_ranges, compare_result
from ..check.ranges import Range
from ..driver.lowering import Schedules
from ..driver.program import Program
from ..driver.roofline import Gpu, Work
from ..driver.shapes import shrunk
from ..storage import from_storage
from .data import CALLS, Data
from .process import Lost, Worker
from .progress import progress

PATIENCE = 8.0
"""The seconds after which the smallest call is taken to hang."""
_SLOWEST_OPERATIONS, _SLOWEST_BYTES = 1e13, 5e10
_SLOWEST_COMPARISON = 2e7
"""All in a second. Only what is slower still is taken to hang."""
_SMALL_SIDE, _SMALL_ELEMENTS = 400, 2**20
"""The sizes for the exact check. The side spans several tiles of any schedule, and fills none's last."""


@dataclass(eq=False)
class Trial:
    """One candidate. `seconds` has a time for each shape, from its latest timing."""

    gemms: Schedules
    cycles: float | None = None
    image: bytes = field(default=b"", repr=False)
    local_bytes: int | None = None
    fault: str | None = None
    seconds: list[float] = field(default_factory=list)

    @property
    def mean_seconds(self) -> float:
        return statistics.geometric_mean(max(each, 1e-9) for each in self.seconds)


def sound(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.fault is None]


def _unpacked(stored: Sequence[Any], values: Sequence[SSAValue]) -> list[Any]:
    pairs = zip(stored, values, strict=True)
    return [from_storage(x, type_of(value).element) if isinstance(x, np.ndarray) else x for x, value in pairs]


class Bench:
    """Runs a program's candidates on one GPU. A candidate that fails gets a `fault`, and is left out."""

    def __init__(self, program: Program, device: int = 0, shown: bool = True) -> None:
        self.program, self._shown, self._worker = program, shown, Worker(device)
        self.warnings: list[str] = []
        self._passed: set[tuple[Data, bytes]] = set()
        self._ranges: dict[Data, list[Range]] = {}
        try:
            gpu: Gpu | None = self._worker.call("gpu")
            if gpu is None:
                raise RuntimeError("timing a kernel needs a CUDA GPU, and this machine has none")
            if gpu.capability != program.target.runs_on:
                raise RuntimeError(
                    f"the kernel needs {program.arch}, and {gpu.name} is sm_{gpu.capability}: name no "
                    "architecture, or choose a GPU with CUDA_VISIBLE_DEVICES"
                )
            warn_if_untested(program.arch)  # the worker's own warning is not shown
        except BaseException:
            self.close()
            raise
        self.gpu = gpu

    def close(self) -> None:
        self._worker.close()

    def _patience(self, sizes: Mapping[str, int], calls: int, comparisons: int = 0) -> float:
        work = Work.of(self.program.epi_function, sizes)
        call = work.operations / _SLOWEST_OPERATIONS + work.bytes / _SLOWEST_BYTES + 1e-3
        return PATIENCE + calls * call + comparisons * work.bytes / _SLOWEST_COMPARISON

    def check(
        self, trials: Sequence[Trial], shapes: Sequence[Mapping[str, int]], transposed: frozenset[int]
    ) -> None:
        """Against the program's meaning at small sizes, and against each other at the real ones."""
        self.check_exactly(sound(trials), shapes[0], transposed)
        for sizes in shapes:
            left = sound(trials)
            differing = self._differing(left, sizes, transposed)
            if len(differing) > len(sound(left)) / 2:  # then the reference is the odd one out
                others = [trial for trial in sound(left) if trial not in differing]
                differing = self._differing([*differing, *others], sizes, transposed)
            for trial, fault in differing.items():
                trial.fault = f"is wrong: {fault}"

    def check_exactly(
        self, trials: Sequence[Trial], sizes: Mapping[str, int], transposed: frozenset[int]
    ) -> None:
        """At smaller sizes than these. A program whose literal sizes are large has none, and passes."""
        if (small := shrunk(self.program.epi_function, sizes, _SMALL_SIDE, _SMALL_ELEMENTS)) is None:
            return
        function = self.program.epi_function
        data = Data.of(function, small, transposed, dyadic=True)
        unchecked = [trial for trial in trials if (data, trial.image) not in self._passed]
        for trial in progress("checking, small", unchecked, len(unchecked), self._shown):
            self._worker.load(data)
            if data not in self._ranges:
                args = _unpacked(self._worker.call("arguments"), function.body.args)
                self._ranges[data] = allowed_ranges(function, args, self.program.fast_math)
            try:
                stored = self._worker.call("run", trial.image, seconds=self._patience(small, 1, 1))
                for i, result in enumerate(_unpacked(stored, function.returned)):
                    compare_result(f"result {i}", result, data.results[i][0], self._ranges[data][i])
                self._passed.add((data, trial.image))
            except Lost as fault:
                trial.fault = f"failed: {fault}"
            except Mismatch as fault:
                trial.fault = f"is wrong: {fault}"

    def _differing(
        self, trials: Sequence[Trial], sizes: Mapping[str, int], transposed: frozenset[int]
    ) -> dict[Trial, str]:
        """Those whose results differ from the first that runs."""
        data, patience = (
            Data.of(self.program.epi_function, sizes, transposed, True),
            self._patience(sizes, 1, 1),
        )
        reference, differing = None, {}
        for trial in progress("checking, full size", trials, len(trials), self._shown):
            if self._worker.load(data) and reference:
                self._worker.call("keep", reference.image, seconds=patience)
            try:
                if reference is None:
                    self._worker.call("keep", trial.image, seconds=patience)
                    reference = trial
                elif fault := self._worker.call("compare", trial.image, seconds=patience):
                    differing[trial] = fault
            except Lost as fault:
                trial.fault = f"failed: {fault}"
        return differing

    def time(
        self,
        trials: Sequence[Trial],
        shapes: Sequence[Mapping[str, int]],
        transposed: frozenset[int],
        rounds: int,
    ) -> None:
        """Times the candidates together, so that their times can be compared."""
        for trial in trials:
            trial.seconds = []
        for sizes in progress(f"timing {len(sound(trials))} kernels", shapes, len(shapes), self._shown):
            data = Data.of(self.program.epi_function, sizes, transposed, dyadic=False)
            while left := sound(trials):
                try:
                    for trial, seconds in zip(left, self._replay(left, data, sizes, rounds), strict=True):
                        trial.seconds.append(seconds)
                    break
                except Lost as fault:
                    self._blame(left, data, sizes, rounds)
                    if sound(left) == left:
                        raise RuntimeError(f"timing failed, but no candidate fails alone: {fault}") from None

    def _replay(self, trials: Sequence[Trial], data: Data, sizes: Mapping[str, int], rounds: int) -> Any:
        self._worker.load(data)
        patience = self._patience(sizes, len(trials) * (rounds + 2) * CALLS)
        images = [trial.image for trial in trials]
        seconds, self.warnings = self._worker.call("time", images, rounds, seconds=patience)
        return seconds

    def _blame(self, trials: Sequence[Trial], data: Data, sizes: Mapping[str, int], rounds: int) -> None:
        for trial in trials:
            try:
                self._replay([trial], data, sizes, 2 * rounds)
            except Lost as fault:
                trial.fault = f"failed: {fault}"

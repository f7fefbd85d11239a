"""The process in which candidates run: `python -m fgc.compiler.tuning.worker DESCRIPTOR DEVICE`.

A fault or a hang ruins a CUDA context, so this process ends at its first failure. It answers calls of
`Session`'s methods, each with a pair of a result and a fault.
"""

import functools
import math
import os
import statistics
import sys
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ...dialects.core.types import Element
from ...dialects.reference.types import Array, cast
from ...runtime import DeviceArray, Kernel, SlowPathWarning, device
from ...runtime.elements import STORAGE, numpy_dtype
from ...runtime.frame import Frame
from ...runtime.frameworks import FRAMEWORKS, Framework
from ...runtime.native import load_library
from ..driver.roofline import Gpu
from ..inputs import Recipe
from ..storage import to_storage
from .agreement import disagreements
from .data import CALLS, Data

_CHUNK = 2**20
_NAN = 0xFF


@dataclass(frozen=True)
class _Tensor:
    memory: DeviceArray
    transposed: bool = False

    @staticmethod
    def empty(element: Element, shape: Sequence[int], index: int, transposed: bool = False) -> "_Tensor":
        stored = (*shape[:-1], shape[-1] // 2) if element.is_packed else tuple(shape)
        return _Tensor(DeviceArray(stored, STORAGE[str(element)].dtype, index), transposed)

    @property
    def strides(self) -> list[int] | None:
        shape = self.memory.shape
        outer = (math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 2))
        return [*outer, 1, shape[-2]] if self.transposed else None

    def numpy(self) -> Array:
        array = self.memory.numpy()
        return array.reshape(array.mT.shape).mT if self.transposed else array


class _Tensors(Framework):
    """Calls share one workspace, as a caching allocator would have it, so graphs hold no allocations."""

    def __init__(self) -> None:
        self.memory: DeviceArray | None = None

    def describe(self, frame: Frame, index: int, tensor: _Tensor) -> None:
        memory = tensor.memory
        frame.set_tensor(index, memory.address, memory.device, memory.dtype, memory.shape, tensor.strides)

    def workspace(self, size: int, device: int, stream: int) -> tuple[object, int]:
        if self.memory is None or self.memory.nbytes < size:
            self.memory = DeviceArray((size,), "uint8", device)
        return None, self.memory.address


class Session:
    def __init__(self, index: int) -> None:
        self._device = index
        self._framework = FRAMEWORKS[_Tensor] = _Tensors()
        self._data = Data((), ())
        self._copies: list[list[Any]] = []
        self._outputs: list[_Tensor] = []
        self._results: list[Array] = []
        self._reference: list[Array] = []

    def gpu(self) -> Gpu | None:
        return Gpu.of(self._device) if self._device < device.device_count() else None

    def load(self, data: Data) -> None:
        """Makes the arguments. For timing, weights that fit in L2 get a copy for each call."""
        self._data, self._copies, self._outputs, self._reference = data, [], [], []
        rng, cache = np.random.default_rng(0), device.device_attribute(self._device, "L2_CACHE_SIZE")
        columns = []
        for number, recipe in enumerate(data.arguments):
            make = functools.partial(self._argument, recipe, rng, number in data.transposed)
            first = make()
            rotated = not data.dyadic and recipe.kind == "weights" and first.memory.nbytes <= cache
            columns.append([first, *(make() if rotated else first for _ in range(CALLS - 1))])
        self._copies = [list(args) for args in zip(*columns, strict=True)]
        self._outputs = [_Tensor.empty(element, shape, self._device) for element, shape in data.results]
        self._results = self._host_arrays()

    def _host_arrays(self) -> list[Array]:
        return [np.empty(each.memory.shape, numpy_dtype(each.memory.dtype)) for each in self._outputs]

    def _argument(self, recipe: Recipe, rng: np.random.Generator, transposed: bool) -> Any:
        """A large tensor is pieced together from random stretches of one pool of values."""
        dyadic, count = self._data.dyadic, math.prod(recipe.shape)
        if recipe.on_host:
            return recipe.draw(rng, dyadic)
        whole = count <= _CHUNK or recipe.kind == "ends"
        pool = replace(recipe, shape=(count if whole else 2 * _CHUNK,)).draw(rng, dyadic)
        if dyadic and recipe.kind == "weights" and recipe.element.is_float and recipe.element.bits > 4:
            # A power of two keeps sums exact, and of the size that an epilogue expects.
            scale = np.float32(2.0 ** -min(recipe.extent.bit_length() // 2 - 2, 7))
            pool = cast(pool.astype(np.float32) * scale, recipe.element)
        pool, tensor = to_storage(pool), _Tensor.empty(recipe.element, recipe.shape, self._device, transposed)
        stored, step = math.prod(tensor.memory.shape), max(pool.size // (1 if whole else 2), 1)
        for start in range(0, stored, step):
            piece = pool[rng.integers(pool.size - step + 1) if pool.size else 0 :][
                : min(step, stored - start)
            ]
            device.write(self._device, tensor.memory.address + start * pool.itemsize, piece)
        return tensor

    def arguments(self) -> list[Any]:
        """As they are stored."""
        return [each.numpy() if isinstance(each, _Tensor) else each for each in self._copies[0]]

    def run(self, image: bytes) -> list[Array]:
        """The results of a call whose outputs and workspace start as NaN."""
        for memory in filter(None, (*(each.memory for each in self._outputs), self._framework.memory)):
            device.fill(self._device, memory.address, _NAN, memory.nbytes)
        device.synchronize(self._device, 0)
        Kernel([load_library(image)])(*self._copies[0], out=self._outputs)
        for output, array in zip(self._outputs, self._results, strict=True):
            device.read(self._device, output.memory.address, array)
        return self._results

    def keep(self, image: bytes) -> None:
        """Makes a library's results the reference."""
        self._reference, self._results = self.run(image), self._host_arrays()

    def compare(self, image: bytes) -> str | None:
        """How a library's results differ from the reference, if they do."""
        for number, (ours, theirs) in enumerate(zip(self.run(image), self._reference, strict=True)):
            element, shape = self._data.results[number]
            if count := disagreements(ours.reshape(-1), theirs.reshape(-1), element):
                return (
                    f"{count} of the {math.prod(shape)} elements of result {number} differ from the others'"
                )
        return None

    def time(self, images: Sequence[bytes], rounds: int) -> tuple[list[float], list[str]]:
        """Each library's median seconds for a call, and the warnings of the calls."""

        def calls(kernel: Kernel, stream: int) -> None:
            for args in self._copies:
                kernel(*args, out=self._outputs, stream=stream)

        kernels = [Kernel([load_library(image)]) for image in images]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SlowPathWarning)
            for kernel in kernels:  # the workspace grows now, and not under a graph that uses it
                kernel(*self._copies[0], out=self._outputs)
                device.synchronize(self._device, 0)
        works = [functools.partial(calls, kernel) for kernel in kernels]
        times = device.replay_seconds(works, self._device, rounds)
        said = list(dict.fromkeys(str(warning.message) for warning in caught))
        return [statistics.median(each) / CALLS for each in times], said


def _follow_parent() -> None:
    """Ends a hung process too, once the parent's end of standard input closes."""
    os.read(0, 1)
    os._exit(0)


def main(descriptor: str, index: str) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    connection, session = Connection(int(descriptor)), Session(int(index))
    try:
        while True:
            method, arguments = connection.recv()
            try:
                connection.send((getattr(session, method)(*arguments), None))
            except Exception as fault:
                while isinstance(fault.__context__, RuntimeError):  # cleaning up fails too
                    fault = fault.__context__
                connection.send((None, str(fault) or type(fault).__name__))
                return
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

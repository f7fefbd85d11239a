"""Whether two kernels' results agree, at sizes that are too large for `check`."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from ...dialects.core.types import Element
from ...dialects.reference.types import DTYPES, Array
from ..storage import from_storage

_CHUNK = 2**20
_TOLERANCE = 2**-8
_FLIPS = 1e-3
"""The share of integers that may round the other way."""


def disagreements(result: Array, reference: Array, element: Element) -> int:
    """How many elements differ by more than the order of a sum can explain. The arrays are flat, as stored.

    On dyadic inputs most results have the same bits, which is quick to see.
    """

    def count(start: int) -> int:
        ours, theirs = result[start : start + _CHUNK], reference[start : start + _CHUNK]
        if np.array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}")):
            return 0
        ours, theirs = from_storage(ours, element), from_storage(theirs, element)
        if element.is_float:
            return _floats(ours, theirs, element)
        if element is Element.i1:
            ours, theirs = ours.view(np.uint8), theirs.view(np.uint8)
        gaps = np.abs(ours.astype(np.int64) - theirs.astype(np.int64))
        differing = int(np.count_nonzero(gaps))
        return differing if differing > _FLIPS * gaps.size + 1 else int(np.count_nonzero(gaps > 1))

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(count, range(0, result.size, _CHUNK)))


def _floats(result: Array, reference: Array, element: Element) -> int:
    limits = ml_dtypes.finfo(DTYPES[element])
    with np.errstate(all="ignore"):
        ours, theirs = result.astype(np.float32), reference.astype(np.float32)
        typical = float(np.abs(theirs[np.isfinite(theirs)]).sum(dtype=np.float64)) / theirs.size
        floor = _TOLERANCE * typical + float(limits.smallest_subnormal)
        close = np.isclose(ours, theirs, max(2 * float(limits.eps), _TOLERANCE), floor, equal_nan=True)
    return int(close.size - np.count_nonzero(close))

"""The NumPy meaning of `scatter`."""

import numpy as np

from ..core.types import Element
from .types import Array, cast


def kept_rows(count: int, index: Array, rows: Array) -> tuple[Array, Array]:
    """The indices that lie among `count` rows, as a vector, and their rows."""
    index = np.asarray(index).astype(np.int64)
    kept = (index >= 0) & (index < count)
    return index[kept], rows[kept]


def scattered(destination: Array, index: Array, rows: Array) -> Array:
    """Of rows with the same index, the last stays. The arrays may have any dtype."""
    result, (positions, rows) = np.array(destination), kept_rows(len(destination), index, rows)
    result[positions] = rows
    return result


def scatter_added(destination: Array, index: Array, rows: Array, element: Element) -> Array:
    wide = np.float64 if element.is_float else np.int64
    totals, (positions, rows) = destination.astype(wide), kept_rows(len(destination), index, rows)
    with np.errstate(all="ignore"):
        np.add.at(totals, positions, rows.astype(wide))
        return (
            cast(totals.astype(np.float32), element) if element.is_float else totals.astype(destination.dtype)
        )

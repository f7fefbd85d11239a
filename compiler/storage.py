"""Between the interpreter's arrays and those that kernels take. They differ in the 4-bit types alone."""

import numpy as np

from ..dialects.core.types import Element
from ..dialects.reference.types import DTYPES, Array

_PACKED = [DTYPES[each] for each in Element if each.is_packed]


def to_storage(array: Array) -> Array:
    if array.dtype not in _PACKED:
        return array
    codes = array.view(np.uint8)
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4


def from_storage(array: Array, element: Element) -> Array:
    if not element.is_packed:
        return array
    codes = np.stack([array & 15, array >> 4], axis=-1)
    return codes.reshape(*array.shape[:-1], 2 * array.shape[-1]).view(DTYPES[element])

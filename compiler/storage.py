"""Between the interpreter's arrays and those that kernels take. They differ in `f4E2M1FN` alone."""

import numpy as np

from ..dialects.core.types import Element
from ..dialects.reference.types import DTYPES, Array

_F4 = DTYPES[Element.f4E2M1FN]


def to_storage(array: Array) -> Array:
    if array.dtype != _F4:
        return array
    codes = array.view(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def from_storage(array: Array, element: Element) -> Array:
    if element is not Element.f4E2M1FN:
        return array
    codes = np.stack([array & 15, array >> 4], axis=-1)
    return codes.reshape(*array.shape[:-1], 2 * array.shape[-1]).view(_F4)

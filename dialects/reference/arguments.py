"""Checking NumPy arguments against a function's types, and binding its sizes."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dims import Facts, bindings
from ..core.ops import counted
from ..core.types import ScalarType, ValueType, integer_range
from .types import DTYPES, Array, convert


def bind_arguments(
    names: Sequence[str], types: Sequence[ValueType], facts: Facts, args: Sequence[Any]
) -> tuple[list[Array], dict[str, int]]:
    """The arguments as arrays, and the value of each size name. Errors name the argument at fault."""
    if len(args) != len(types):
        listed = ", ".join(f"%{name}" for name in names)
        raise TypeError(f"expected {counted(len(types), 'argument')} ({listed}), but got {len(args)}")
    arrays = [_as_array(*each) for each in zip(names, types, args, strict=True)]
    sizes: dict[str, int] = {}
    for name, binding in bindings([each.shape for each in types]).items():
        extent = arrays[binding.argument].shape[binding.axis]
        size = extent / binding.scale
        if size.denominator != 1:
            axis = f"axis {binding.axis} of %{names[binding.argument]}"
            raise ValueError(
                f"{axis} is {types[binding.argument].shape[binding.axis]}, which cannot be {extent}"
            )
        sizes[name] = int(size)
    check_facts(facts, sizes)
    for name, each, array in zip(names, types, arrays, strict=True):
        if array.shape != (wanted := shape_of(each, sizes)):
            raise ValueError(f"%{name} is {each}, so it needs the shape {wanted}, but got {array.shape}")
    return arrays, sizes


def check_facts(facts: Facts, sizes: Mapping[str, int]) -> None:
    for difference in facts.nonnegative:
        if difference.names <= sizes.keys() and difference.evaluate(sizes) < 0:
            raise ValueError(f"{difference} must not be negative, but {difference.values_text(sizes)}")
    for quotient in facts.exact:
        if quotient.names <= sizes.keys():
            quotient.evaluate(sizes)
    for name, bound in facts.bounds.items():
        if sizes.get(name, 0) > bound:
            raise ValueError(f"{name} is bounded by {bound}, but {name} = {sizes[name]}")


def shape_of(value: ValueType, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dim.evaluate(sizes) for dim in value.shape)


def _as_array(name: str, wanted: ValueType, given: Any) -> Array:
    element = wanted.element
    if isinstance(wanted, ScalarType):
        number = given.item() if isinstance(given, np.ndarray | np.generic) and given.ndim == 0 else given
        if not isinstance(number, numbers.Real if element.is_float else numbers.Integral):
            raise TypeError(f"%{name} needs a number of type {element}, but got {type(given).__name__}")
        if not element.is_float:
            low, high = integer_range(element)
            if not low <= int(number) <= high:  # pyright: ignore[reportArgumentType]
                raise ValueError(f"%{name} is {element}, which cannot hold {number}")
        return convert(number, element)
    if not isinstance(given, np.ndarray | np.generic):
        raise TypeError(f"%{name} needs a NumPy array for {wanted}, but got {type(given).__name__}")
    if given.dtype != DTYPES[element]:
        raise TypeError(
            f"%{name} is {wanted}, so it needs the dtype {DTYPES[element]}, but got {given.dtype}"
        )
    if given.ndim != len(wanted.shape):
        raise ValueError(f"%{name} is {wanted}, so it needs rank {len(wanted.shape)}, but got {given.shape}")
    return np.asarray(given)

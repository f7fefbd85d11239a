"""The range of a `scatter`, whose order among rows with the same index is the backend's to choose."""

import numpy as np

from ...dialects import epi
from ...dialects.core.types import Element, type_of
from ...dialects.reference.scatter import kept_rows, scatter_added, scattered
from ...dialects.reference.types import Array, cast, convert
from .ranges import Range
from .sums import sum_range


def scatter_range(op: epi.ScatterOp, destination: Range, index: Range, rows: Range) -> Range:
    element, count = type_of(op.result).element, len(destination.low)
    if not index.certain.all():
        return destination.replaced(np.ones(destination.low.shape, np.bool_), Range.anything(element))
    positions, _ = kept_rows(count, index.low, index.low)
    rows = rows.map(lambda array: kept_rows(count, index.low, array)[1])
    if not op.adds:
        return _any_of(destination, positions, rows)
    if element.is_float:
        return _sums(destination, positions, rows.converted(Element.f32), element)
    exact = Range.point(
        scatter_added(convert(destination.low, element), positions, rows.low, element), element
    )
    unsure = ~destination.certain
    np.logical_or.at(unsure, positions, ~rows.certain)
    return exact.replaced(unsure, Range.anything(element))


def _any_of(destination: Range, positions: Array, rows: Range) -> Range:
    fields = []
    for name, widen in (("low", np.fmin), ("high", np.fmax), ("nan", np.logical_or)):
        fields.append(field := scattered(getattr(destination, name), positions, getattr(rows, name)))
        widen.at(field, positions, getattr(rows, name))
    return Range.of(*fields)


def _sums(destination: Range, positions: Array, rows: Range, element: Element) -> Range:
    """The destination's rows that take equally many terms are summed together."""
    order, counts = (
        np.argsort(positions, kind="stable"),
        np.bincount(positions, minlength=len(destination.low)),
    )
    starts = np.cumsum(counts) - counts
    low, high, nan = (np.array(each) for each in (destination.low, destination.high, destination.nan))
    for count in np.unique(counts[counts > 0]):
        own = np.flatnonzero(counts == count)
        terms = order[starts[own, None] + np.arange(count)]
        pairs = ((low, rows.low), (high, rows.high), (nan, rows.nan))
        stacked = (np.concatenate([first[own, None], rest[terms]], axis=1) for first, rest in pairs)
        total = sum_range(Range(*(np.moveaxis(each, 1, -1) for each in stacked)))
        low[own], high[own] = (cast(end.astype(np.float32), element) for end in (total.low, total.high))
        nan[own] = total.nan
    return Range.of(low, high, nan)

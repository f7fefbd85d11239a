"""The dynamic sizes that count a matmul's tokens, and the values at which a fusion is judged.

One graph serves all values of such a size, so the call that happens to compile it must not decide.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from . import private
from .aten_matmuls import operands
from .graphs import examples, name_of, val

Values = Mapping[Any, int]
"""For `private.assuming`. A symbol that it lacks has its value in the call that is being compiled."""

_COUNTS = (8192, 512, 16)
"""Tokens in training or a prefill, in a wave or less of tiles, and in decoding."""


def _symbols(sizes: Iterable[private.Size]) -> dict[Any, Any]:
    return {symbol: size for size in sizes for symbol in private.symbols(size)}


def _token_axes(matmul: Node) -> tuple[Sequence[private.Size], Sequence[private.Size]]:
    """The sizes that multiply to give the tokens, and the others. A weight gradient has them along K."""
    a, b = map(val, operands(matmul))
    is_transposed = examples(a.stride())[-2] == 1 != examples(a.stride())[-1]
    if is_transposed or ("grouped" in name_of(matmul) and a.dim() == b.dim() == 2):
        return [a.shape[-1]], [*a.shape[:-1], b.shape[-1]]
    return a.shape[:-1], b.shape[-2:]


def _grown(start: Values, limits: Values, sizes: Sequence[private.Size], count: int) -> Values:
    """Doubles each symbol in turn, until the sizes multiply to about `count`."""
    values = dict(start)
    for symbol in itertools.islice(itertools.cycle(values), len(values) * count.bit_length()):
        with private.assuming(values):
            if math.prod(examples(sizes)) * 1.5 > count:
                break
        values[symbol] = min(2 * values[symbol], limits[symbol])
    return values


def spread(matmul: Node) -> list[Values]:
    """Values that the graph allows, the most tokens first. With static sizes there is one, which is empty."""
    sizes, others = _token_axes(matmul)
    found, excluded = _symbols(sizes), _symbols(others)
    symbols = {each: private.size_for(each, found[each]) for each in sorted(found.keys() - excluded, key=str)}
    if not symbols:
        return [{}]
    ranges = {symbol: private.bounds(size) for symbol, size in symbols.items()}
    limits = {symbol: each[-1] for symbol, each in ranges.items()}
    least = {symbol: min(max(each[0], 2), each[-1]) for symbol, each in ranges.items()}
    given = dict(zip(symbols, examples(symbols.values()), strict=True))
    known, chosen = next(iter(symbols.values())), list[Values]()
    for count in _COUNTS:
        # Where a guard wants multiples of 3, say, only the call's own values lead to others that it allows.
        tries = (_grown(start, limits, sizes, count) for start in (least, given))
        values = next((each for each in tries if private.allows(each, known)), given)
        if values not in chosen:
            chosen.append(values)
    return chosen

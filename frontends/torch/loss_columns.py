"""Runs a method of `loss_algebra.Tokens` as one program, as its many operators would hold up the host."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ...compiler import print_ir
from . import ops, replay
from .loss_algebra import Tokens
from .tracing import to_epi

Method = Callable[..., Any]
_F32, _I64 = torch.float32, torch.int64
_SIGNATURES: dict[Method, tuple[Sequence[torch.dtype], int]] = {
    Tokens.places: ([_I64], 0),
    Tokens.first_offset: ([_I64, torch.bool, _F32], 0),
    Tokens.second_offset: ([_F32] * 3, 0),
    Tokens.results: ([_I64, *[_F32] * 5], 1),
    Tokens.factors: ([_I64, *[_F32] * 6], 2),
    Tokens.results_and_factors: ([_I64, *[_F32] * 8], 3),
}
"""The types of the columns, and how many numbers follow them."""


@functools.lru_cache(256)
def encoded(method: Method, tokens: Tokens, interpreter: bool) -> str:
    """Never with `fast_math`, as a small loss lies in the tails of `expm1` and `log1p`."""

    def traced() -> str:
        dtypes, numbers = _SIGNATURES[method]
        columns = (torch.empty(3, 1, dtype=each, device="meta") for each in dtypes)
        return print_ir(to_epi(method, tokens, *columns, *[0.5] * numbers))

    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's tracers and modes
        return ops.encode_text(thread.submit(traced).result(), ops.Options(interpreter=interpreter))


def run(
    method: Method, tokens: Tokens, interpreter: bool, args: Sequence[Any], out: list[Tensor] | None
) -> list[Tensor]:
    count = len(_SIGNATURES[method][0])
    program = ops.program(encoded(method, tokens, interpreter))
    return replay.call(program, list(args[:count]), list(args[count:]), out)

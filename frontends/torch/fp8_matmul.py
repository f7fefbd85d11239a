"""The custom op `fgc::block_scaled_mm`, the GEMM of the fp8 block recipe.

`torch._scaled_mm` takes such scales only on Hopper, with padded tables, and guesses the blocks from shapes.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from . import ops, private
from .conversions import element_for
from .custom_ops import opaque

BLOCK = 128


@functools.cache
def _program(columns: int, dtype: torch.dtype) -> ops.FusedProgram:
    lines = "N" if columns == 1 else f"ceildiv(N, {columns})"
    text = f"""
    epi.func @block_scaled_mm(
        %a: tensor<M x K x f8E4M3FN>,
        %bt: tensor<N x K x f8E4M3FN>,
        %sa: tensor<M x ceildiv(K, {BLOCK}) x f32>,
        %sb: tensor<ceildiv(K, {BLOCK}) x {lines} x f32>
    ) {{
      %b = epi.transpose %bt
      %acc = epi.scaled_matmul %a, %b, %sa, %sb {{block_a = [1, {BLOCK}], block_b = [{BLOCK}, {columns}]}}
      %result = epi.cast %acc {{to = {element_for(dtype).value}}}
      epi.return %result
    }}"""
    return ops.program(ops.encode_text(text, ops.Options()))


def _on_gpu(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    if not a.numel():
        return a.new_zeros(a.shape[0], b.shape[1], dtype=dtype)
    return _program(columns, dtype)([a, b.T, scale_a, scale_b], [])[0]


def _on_cpu(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    left = a.float() * scale_a.repeat_interleave(BLOCK, 1)
    right = b.float() * scale_b.repeat_interleave(BLOCK, 0).repeat_interleave(columns, 1)
    with private.no_autocast():
        return (left @ right).to(dtype)


def _fake(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)


block_scaled_mm: Callable[..., Tensor] = opaque(
    "block_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, int columns, ScalarType dtype)"
    " -> Tensor",
    _on_gpu,
    _fake,
    _on_cpu,
)
"""`a @ b`, with a scale for each 1 x 128 block of `a` and each 128 x `columns` block of `b`."""

"""The `epi` programs of `linear_cross_entropy`, for one chunk of M tokens and a vocabulary of N."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...compiler import compile, interpret, parse
from ...runtime import Kernel
from .devices import made_current
from .ops import to_numpy


@dataclass(frozen=True)
class LossPrograms:
    """Those that find logits take x, the weight, the targets, any bias, and last any soft cap."""

    element: str
    has_bias: bool
    has_cap: bool
    fast_math: bool
    interpreter: bool

    def _function(self, name: str, more: str, raw: str, bias: str, body: str) -> str:
        """`raw` computes `%raw`, and `bias` its `%shift`. `body` gets the logit `%z`, and its `%slope`."""
        arguments = [f"%x: tensor<M x K x {self.element}>, %w: tensor<N x K x {self.element}>"]
        arguments += ["%target: tensor<M x 1 x i32>", *["%b: tensor<N x f32>"] * self.has_bias]
        arguments += [*filter(None, [more]), *["%cap: f32"] * self.has_cap]
        shift = bias if self.has_bias else "%shift = epi.constant {value = -0.0}"
        capped = _CAPPED if self.has_cap else "%z = epi.mul %u, 1.0\n%slope = epi.constant {value = 1.0}"
        lines = raw, shift, "%u = epi.add %raw, %shift", capped, body
        return f"epi.func @{name}({', '.join(arguments)}) {{\n" + "\n".join(lines) + "\n}"

    def _on_logits(self, name: str, more: str, body: str) -> str:
        raw = "%wt = epi.transpose %w\n%raw = epi.matmul %x, %wt"
        hit = '%column = epi.iota %raw {axis = 1}\n%hit = epi.cmp %column, %target {pred = "eq"}'
        return self._function(name, more, raw, "%shift = epi.cast %b {to = f32}", f"{hit}\n{body}")

    @property
    def target_logit(self) -> str:
        """Gives each token's logit for its target, and the soft cap's slope there, with no GEMM."""
        raw = """
            %flat = epi.reshape %target : tensor<M x i32>
            %rows = epi.gather %w, %flat
            %terms = epi.mul %x, %rows
            %raw = epi.reduce %terms {kind = "sum", axes = [1]}"""
        body = "%slopes = epi.broadcast %slope : tensor<M x 1 x f32>\nepi.return %z, %slopes"
        return self._function("target_logit", "", raw, "%shift = epi.gather %b, %target", body)

    @property
    def statistics(self) -> str:
        """Gives each token's logsumexp, its target's logit and its mean logit, and stores no logit."""
        body = """
            %total = epi.reduce %z {kind = "logsumexp", axes = [1]}
            %only = epi.select %hit, %z, 0.0
            %picked = epi.reduce %only {kind = "sum", axes = [1]}
            %mean = epi.reduce %z {kind = "mean", axes = [1]}
            epi.return %total, %picked, %mean"""
        return self._on_logits("loss_statistics", "", body)

    @property
    def exponentials(self) -> str:
        """Gives (gain * exp(z - offset) - floor) * slope, and each token's sum of exp(z - offset).

        The target's exponential is left out.
        """
        body = f"""
            %shifted = epi.sub %z, %offset
            %all = epi.exp %shifted
            %others = epi.select %hit, 0.0, %all
            %sum = epi.reduce %others {{kind = "sum", axes = [1]}}
            %raised = epi.mul %others, %gain
            %lowered = epi.sub %raised, %floor
            %wide = epi.mul %lowered, %slope
            %e = epi.cast %wide {{to = {self.element}}}
            epi.return %e, %sum"""
        more = "%offset: tensor<M x 1 x f32>, %gain: tensor<M x 1 x f32>, %floor: f32"
        return self._on_logits("loss_exponentials", more, body)

    @property
    def input_gradient(self) -> str:
        return f"""
            epi.func @loss_dx(%e: tensor<M x N x {self.element}>, %w: tensor<N x K x {self.element}>,
                              %scale: tensor<M x 1 x f32>) {{
              %acc = epi.matmul %e, %w
              %dx = epi.mul %acc, %scale
              epi.return %dx
            }}"""

    def weight_gradient(self, accumulates: bool) -> str:
        """E's transpose times the scaled x. With a column of ones for x, that is the bias's gradient."""
        return f"""
            epi.func @loss_dw(%e: tensor<M x N x {self.element}>, %x: tensor<M x K x {self.element}>,
                              %scale: tensor<M x 1 x f32>{", %before: tensor<N x K x f32>" * accumulates}) {{
              %wide = epi.mul %x, %scale
              %scaled = epi.cast %wide {{to = {self.element}}}
              %et = epi.transpose %e
              %acc = epi.matmul %et, %scaled
              %dw = epi.add %acc, {"%before" if accumulates else "-0.0"}
              epi.return %dw
            }}"""

    def run(self, text: str, *args: Any, out: list[torch.Tensor]) -> list[torch.Tensor]:
        if not self.interpreter:
            with made_current(out[0].device):
                _kernel(text, self.fast_math)(*args, out=out)
            return out
        found = interpret(parse(text), *(to_numpy(x) if isinstance(x, torch.Tensor) else x for x in args))
        for tensor, array in zip(out, found if len(out) > 1 else [found], strict=True):
            tensor.copy_(torch.from_numpy(array.astype(np.float32)))
        return out


_CAPPED = """
    %reciprocal = epi.recip %cap
    %ratio = epi.mul %u, %reciprocal
    %t = epi.tanh %ratio
    %z = epi.mul %t, %cap
    %square = epi.mul %t, %t
    %slope = epi.sub 1.0, %square"""


@functools.cache
def _kernel(text: str, fast_math: bool) -> Kernel:
    return compile(text, fast_math=fast_math)

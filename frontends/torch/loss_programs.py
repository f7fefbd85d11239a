"""The `epi` programs of a linear layer's cross-entropy, for one chunk of M tokens and a vocabulary of N."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

from . import ops, replay
from .conversions import element_for
from .loss_options import Form, LossOptions

_COLUMN = "tensor<M x 1 x f32>"
_ARGUMENTS = {
    "e": "tensor<M x N x {element}>",
    "x": "tensor<M x K x {element}>",
    "w": "tensor<N x K x {element}>",
    "bias": "tensor<N x f32>",
    "target": "tensor<M x 1 x i32>",
    "ends": "tensor<1 x i32>",
    "slots": "tensor<M x i32>",
    "before": "tensor<N x K x f32>",
    "shift": "tensor<K x f32>",
    "factor": "tensor<f32>",
    "flat": "tensor<S x {element}>",
    "entry": "tensor<M x 1 x {element}>",
    **dict.fromkeys(("offset", "gain", "floor", "scale"), _COLUMN),
    **dict.fromkeys(("pitch", "classes"), "i32"),
    **dict.fromkeys(("z_scale", "z_cap", "y_scale", "y_cap"), "f32"),
}
"""A program takes those that its body uses, in this order."""

_MATMUL = """
    %wt = epi.transpose %w
    %raw = epi.matmul %x, %wt"""
_MATMUL_UP_TO_END = """
    %group = epi.reshape %w : tensor<1 x N x K x {element}>
    %wt = epi.transpose %group
    %raw = epi.grouped_matmul %x, %wt, %ends"""
_WEIGHT_MATMUL = """
    %wide = epi.mul %x, {scale}
    %scaled = epi.cast %wide {to = {element}}
    %et = epi.transpose %e
    %acc = epi.matmul %et, %scaled"""
_HIT = """
    %column = epi.iota %raw {axis = 1}
    %hit = epi.cmp %column, %target {pred = "eq"}"""
_OTHERS = """
    %shifted = epi.sub %z, %offset
    %all = epi.exp %shifted
    %others = epi.select %hit, 0.0, %all"""


def _formed(name: str, form: Form) -> str:
    """Computes a logit from `%u`, with the slope of its tanh."""
    if form.cap is None:
        return f"""
            %{name} = epi.mul %u, {"1.0" if form.scale == 1 else f"%{name}_scale"}
            %{name}_slope = epi.constant {{value = 1.0}}"""
    return f"""
        %{name}_ratio = epi.mul %u, %{name}_scale
        %{name}_tanh = epi.tanh %{name}_ratio
        %{name} = epi.mul %{name}_tanh, %{name}_cap
        %{name}_square = epi.mul %{name}_tanh, %{name}_tanh
        %{name}_slope = epi.sub 1.0, %{name}_square"""


def _reduced(name: str, kind: str, operand: str) -> str:
    return f'\n%{name} = epi.reduce %{operand} {{kind = "{kind}", axes = [1]}}'


@dataclass(frozen=True)
class Program:
    text: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]


class LossPrograms:
    """In each, `%z` is the logit that the loss sees, and `%y` the one that is stored."""

    def __init__(self, options: LossOptions, dtype: torch.dtype, has_bias: bool) -> None:
        self.options, self.element, self.has_bias = options, element_for(dtype), has_bias
        self._final: dict[torch.dtype, Program] = {}
        self._numbers: dict[str, float | None] = {}
        for name, form in (("z", options.form), ("y", options.stored or Form())):
            self._numbers |= {f"{name}_scale": form.scale, f"{name}_cap": form.cap}

    def _program(self, name: str, body: str, *results: str) -> Program:
        used = set(re.findall(r"%(\w+)", body))
        arguments = tuple(each for each in _ARGUMENTS if each in used)
        signature = ", ".join(f"%{each}: {_ARGUMENTS[each]}" for each in arguments)
        lines = [*map(str.strip, body.strip().splitlines()), f"epi.return %{', %'.join(results)}"]
        attributes = "attributes {skip_ungrouped_rows = true} " * ("ends" in used)
        text = f"epi.func @loss_{name}({signature}) {attributes}{{\n  " + "\n  ".join(lines) + "\n}"
        return Program(text.replace("{element}", str(self.element)), arguments, results)

    def _logits(self, raw: str, bias: str = "%bias") -> str:
        return f"{raw}\n%u = epi.add %raw, {bias if self.has_bias else '-0.0'}" + _formed(
            "z", self.options.form
        )

    def _first(self, name: str, body: str, *results: str) -> Program:
        """A forward pass's first GEMM, which also gives the logits and their sum if they are needed."""
        options, body = self.options, self._logits(_MATMUL) + _HIT + body
        if options.smoothing:
            body, results = body + _reduced("total", "sum", "z"), (*results, "total")
        if options.stored:
            is_same = options.stored == options.form
            body += "" if is_same else _formed("y", options.stored)
            body += f"\n%logits = epi.cast %{'z' if is_same else 'y'} {{to = {options.stored_element}}}"
            results = *results, "logits"
        return self._program(name, body, *results)

    def _exponentials(self) -> str:
        narrow = "\n%wide = epi.mul %others, %z_slope\n%narrow = epi.cast %wide {to = {element}}"
        return _OTHERS + narrow + _reduced("sum", "sum", "others")

    @functools.cached_property
    def target_logit(self) -> Program:
        """Each token's logit for its target, and the slope there, with no GEMM."""
        raw = """
            %listed = epi.reshape %target : tensor<M x i32>
            %rows = epi.gather %w, %listed
            %terms = epi.mul %x, %rows"""
        raw += _reduced("raw", "sum", "terms") + "\n%own = epi.gather %bias, %target" * self.has_bias
        body = self._logits(raw, "%own") + f"\n%slope = epi.broadcast %z_slope : {_COLUMN}"
        return self._program("target_logit", body, "z", "slope")

    @functools.cached_property
    def statistics(self) -> Program:
        """Each token's logsumexp, and its target's logit."""
        body = _reduced("logsumexp", "logsumexp", "z") + "\n%only = epi.select %hit, %z, 0.0"
        return self._first("statistics", body + _reduced("picked", "sum", "only"), "logsumexp", "picked")

    @functools.cached_property
    def exponentials(self) -> Program:
        """exp(z - offset) times the slope, and each token's sum of exp(z - offset), without the target's.

        It also gives each token's largest logit.
        """
        body = self._exponentials() + _reduced("peak", "max", "z")
        return self._first("exponentials", body, "narrow", "sum", "peak")

    @functools.cached_property
    def repair(self) -> Program:
        """`exponentials` for the rows in `slots`. Rows from `ends` on take no time, and get no sum."""
        body = self._logits(_MATMUL_UP_TO_END) + _HIT + self._exponentials()
        return self._program("repair", body + "\n%mended = epi.scatter %e, %slots, %narrow", "mended", "sum")

    @functools.cached_property
    def logit_gradient(self) -> Program:
        """(gain * exp(z - offset) - floor) times the slope."""
        body = """
            %raised = epi.mul %others, %gain
            %lowered = epi.sub %raised, %floor
            %wide = epi.mul %lowered, %z_slope
            %narrow = epi.cast %wide {to = {element}}"""
        return self._program("logit_gradient", self._logits(_MATMUL) + _HIT + _OTHERS + body, "narrow")

    @functools.cached_property
    def target_entries(self) -> Program:
        """Writes each `entry` into E, which is `flat` with its padding, if this rank has its target."""
        body = """
            %row = epi.iota %target {axis = 0}
            %start = epi.mul %row, %pitch
            %place = epi.add %start, %target
            %from = epi.cmp %target, 0 {pred = "ge"}
            %below = epi.cmp %target, %classes {pred = "lt"}
            %here = epi.and %from, %below
            %own = epi.select %here, %place, -1
            %written = epi.scatter %flat, %own, %entry"""
        return self._program("target_entries", body, "written")

    @functools.cached_property
    def input_gradient(self) -> Program:
        return self._program("dx", "%acc = epi.matmul %e, %w\n%dx = epi.mul %acc, %scale", "dx")

    @functools.cached_property
    def weight_gradients(self) -> tuple[Program, ...]:
        """E's transpose times the scaled x, for the first chunk and added to the earlier ones'.

        With a column of ones for x, that is the bias's gradient.
        """
        matmul = _WEIGHT_MATMUL.replace("{scale}", "%scale")
        sums = (f"{matmul}\n%dw = epi.add %acc, {addend}" for addend in ("-0.0", "%before"))
        return tuple(self._program("dw", body, "dw") for body in sums)

    def final_weight_gradient(self, dtype: torch.dtype) -> Program:
        """For a single chunk, times `factor`. With label smoothing, `shift` is added to each class's row."""
        if dtype not in self._final:
            body = "%both = epi.mul %scale, %factor" + _WEIGHT_MATMUL.replace("{scale}", "%both")
            body += "\n%moved = epi.mul %shift, %factor" * bool(self.options.smoothing)
            body += f"\n%sum = epi.add %acc, {'%moved' if self.options.smoothing else '-0.0'}"
            body += f"\n%dw = epi.cast %sum {{to = {element_for(dtype)}}}"
            self._final[dtype] = self._program("dw", body, "dw")
        return self._final[dtype]

    def encoded(self, program: Program) -> str:
        return _encoded(program.text, self.options.fast_math, self.options.interpreter)

    def run(self, program: Program, values: dict[str, Any]) -> None:
        """`values` has the program's tensors, those for its results included, and may have more."""
        values = values | self._numbers
        args, out = [values[each] for each in program.arguments], [values[each] for each in program.results]
        count = sum(isinstance(each, torch.Tensor) for each in args)
        replay.call(ops.program(self.encoded(program)), args[:count], args[count:], out)


programs_for = functools.lru_cache(256)(LossPrograms)


@functools.cache
def _encoded(text: str, fast_math: bool, interpreter: bool) -> str:
    return ops.encode_text(text, ops.Options(fast_math=fast_math, interpreter=interpreter))

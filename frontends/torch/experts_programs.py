"""The `epi` programs of a layer of experts.

T tokens each take `top_k` of G experts. That makes M rows, which are sorted by expert. `%token` has each
row's token, `%row` has each token's rows, and `%ends` says where each expert's rows end. A choice of no
expert has the row -1, which gathers zeros.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from ...compiler import parse
from . import ops
from .translate import Translation

_ENDS, _TOKEN = "%ends: tensor<G x i32>", "%token: tensor<M x i32>"
ONES = 8
"""The columns of ones that sum each expert's rows: the 16 bytes that TMA needs of a row."""


@dataclass(frozen=True)
class ExpertsPrograms:
    """The tokens have `hidden` columns, H has `width`, and A has `inner`. `gate` is from `gate_of`.

    Weights are `[G, out, in]`, or `[G, in, out]` if `is_transposed`.
    """

    element: str
    hidden: int
    width: int
    inner: int
    top_k: int
    is_transposed: bool
    has_bias: bool
    gate: str
    fast_math: bool
    interpreter: bool

    def _matrix(self, name: str, rows: str, columns: int) -> str:
        return f"%{name}: tensor<{rows} x {columns} x {self.element}>"

    def _choices(self, name: str, element: str) -> str:
        return f"%{name}: tensor<T x {self.top_k} x {element}>"

    def _weight(self, outputs: int, inputs: int) -> str:
        rows, columns = (inputs, outputs) if self.is_transposed else (outputs, inputs)
        return self._matrix("w", f"G x {rows}", columns)

    def _bias(self, outputs: int) -> list[str]:
        return [self._matrix("b", "G", outputs)] * self.has_bias

    def _times_weight(self, result: str, rows: str, is_backward: bool) -> str:
        if is_backward != self.is_transposed:
            return f"%{result} = epi.grouped_matmul %{rows}, %w, %ends"
        return f"%wt = epi.transpose %w\n%{result} = epi.grouped_matmul %{rows}, %wt, %ends"

    def _linear(self, result: str, rows: str) -> str:
        if not self.has_bias:
            return self._times_weight(result, rows, is_backward=False)
        return f"""
            {self._times_weight("acc", rows, is_backward=False)}
            %expert = epi.group_index %ends : tensor<M x i32>
            %bias = epi.gather %b, %expert
            %{result} = epi.add %acc, %bias"""

    def _combined(self, is_weighted: bool, element: str) -> str:
        """Stores `%y`, and returns the sum of each token's rows of it."""
        weighted = f"""
            %weights = epi.reshape %s : tensor<T x {self.top_k} x 1 x f32>
            %terms = epi.mul %chosen, %weights"""
        return f"""
            %stored = epi.cast %y {{to = {self.element}}}
            %chosen = epi.gather %stored, %row
            {weighted * is_weighted}
            %sums = epi.reduce {"%terms" if is_weighted else "%chosen"} {{kind = "sum", axes = [1]}}
            %flat = epi.reshape %sums : tensor<T x {self.hidden} x f32>
            %result = epi.cast %flat {{to = {element}}}
            epi.return %result"""

    def up(self, keeps_h: bool) -> str:
        """Gives A, and perhaps H."""
        arguments = [self._matrix("x", "T", self.hidden), self._weight(self.width, self.hidden)]
        body = f"""
            %rows = epi.gather %x, %token
            {self._linear("wide", "rows")}
            %gated = epi.call %wide {{callee = "gate"}}
            %a = epi.cast %gated {{to = {self.element}}}
            %h = epi.cast %wide {{to = {self.element}}}
            epi.return %a{", %h" * keeps_h}"""
        return self._function("up", [*arguments, *self._bias(self.width), _TOKEN, _ENDS], body, "gate")

    def down(self, element: str) -> str:
        """Gives the layer's result, with this element type."""
        arguments = [self._matrix("a", "M", self.inner), self._weight(self.hidden, self.inner)]
        arguments += [*self._bias(self.hidden), self._choices("s", "f32"), self._choices("row", "i32"), _ENDS]
        return self._function("down", arguments, self._linear("y", "a") + self._combined(True, element))

    def gate_gradient(self, wanted: Sequence[str]) -> str:
        """Gives those that are wanted of "dh", "scaled", which is s * A, and "ds" without the bias's part."""
        arguments = [self._matrix("do", "T", self.hidden), self._weight(self.hidden, self.inner)]
        arguments += [self._matrix("h", "M", self.width), "%s: tensor<M x 1 x f32>"]
        arguments += [self._choices("row", "i32"), _TOKEN, _ENDS]
        body = f"""
            %rows = epi.gather %do, %token
            {self._times_weight("g", "rows", is_backward=True)}
            %da = epi.mul %g, %s
            %wide = epi.cast %h {{to = f32}}
            %a, %dwide = epi.call %wide, %da {{callee = "gate_gradient"}}
            %dh = epi.cast %dwide {{to = {self.element}}}
            %weighted = epi.mul %a, %s
            %scaled = epi.cast %weighted {{to = {self.element}}}
            %terms = epi.mul %g, %a
            %sums = epi.reduce %terms {{kind = "sum", axes = [1]}}
            %sorted = epi.reshape %sums : tensor<M x f32>
            %ds = epi.gather %sorted, %row
            epi.return {", ".join(f"%{each}" for each in wanted)}"""
        return self._function("dh", arguments, body, "gate_gradient")

    def input_gradient(self) -> str:
        arguments = [self._matrix("dh", "M", self.width), self._weight(self.width, self.hidden)]
        body = self._times_weight("y", "dh", is_backward=True) + self._combined(False, self.element)
        return self._function("dx", [*arguments, self._choices("row", "i32"), _ENDS], body)

    def weight_gradient(self, is_up: bool) -> str:
        """The up projection's from X and dH, or the down projection's from dO and s * A."""
        arguments = [self._matrix("tokens", "T", self.hidden)]
        arguments += [self._matrix("sorted", "M", self.width if is_up else self.inner), _TOKEN, _ENDS]
        left, right = ("rows", "sorted") if is_up == self.is_transposed else ("sorted", "rows")
        body = f"""
            %rows = epi.gather %tokens, %token
            %left = epi.transpose %{left}
            %acc = epi.grouped_matmul %left, %{right}, %ends
            %dw = epi.cast %acc {{to = {self.element}}}
            epi.return %dw"""
        return self._function("dw_up" if is_up else "dw_down", arguments, body)

    def up_bias_gradient(self) -> str:
        """Sums each expert's rows of dH, as a GEMM with ones. All its columns are equal."""
        body = f"""
            %left = epi.transpose %dh
            %acc = epi.grouped_matmul %left, %ones, %ends
            %one = epi.reduce %acc {{kind = "max", axes = [2]}}
            %flat = epi.reshape %one : tensor<G x {self.width} x f32>
            %db = epi.cast %flat {{to = {self.element}}}
            epi.return %db"""
        arguments = [self._matrix("dh", "M", self.width), self._matrix("ones", "M", ONES), _ENDS]
        return self._function("db_up", arguments, body)

    def down_bias_gradient(self) -> str:
        """Multiplies dO by each token's weight for every expert, so dO is read once and not top_k times."""
        arguments = [self._matrix("do", "T", self.hidden), self._choices("s", "f32")]
        body = f"""
            %position = epi.iota %ends {{axis = 0}}
            %expert = epi.reshape %position : tensor<G x 1 x 1 x i32>
            %hit = epi.cmp %index, %expert {{pred = "eq"}}
            %terms = epi.select %hit, %s, 0.0
            %sums = epi.reduce %terms {{kind = "sum", axes = [2]}}
            %flat = epi.reshape %sums : tensor<G x T x f32>
            %dense = epi.cast %flat {{to = {self.element}}}
            %acc = epi.matmul %dense, %do
            %db = epi.cast %acc {{to = {self.element}}}
            epi.return %db"""
        return self._function("db_down", [*arguments, self._choices("index", "i64"), _ENDS], body)

    def with_bias_terms(self) -> str:
        """Adds to ds each token's dO times its expert's bias, out of one GEMM with all the biases."""
        arguments = [self._matrix("do", "T", self.hidden), *self._bias(self.hidden)]
        arguments += [self._choices(*each) for each in (("ds", "f32"), ("index", "i64"), ("row", "i32"))]
        body = """
            %bt = epi.transpose %b
            %acc = epi.matmul %do, %bt
            %flat = epi.reshape %acc : tensor<T*G x f32>
            %token = epi.iota %index {axis = 0}
            %experts = epi.dim {value = G}
            %first = epi.mul %token, %experts
            %place = epi.add %first, %index
            %term = epi.gather %flat, %place
            %sum = epi.add %ds, %term
            %is_chosen = epi.cmp %row, 0 {pred = "ge"}
            %result = epi.select %is_chosen, %sum, 0.0
            epi.return %result"""
        return self._function("ds", arguments, body)

    def _function(self, name: str, arguments: Sequence[str], body: str, callee: str = "") -> str:
        arguments = [*arguments, *["%unused: f32"] * len(_floats())]
        own = f"epi.func @experts_{name}({', '.join(arguments)}) {{\n{body}\n}}"
        return f"{self.gate}\n{own}" if callee else own

    def run(self, text: str, *tensors: Tensor | None) -> list[Tensor]:
        """A tensor that is None is left out."""
        given = [each for each in tensors if each is not None]
        return ops.run(_encoded(text, self.fast_math, self.interpreter), given, [], _floats())


def _floats() -> list[float]:
    """`torch.export.save` cannot write an empty list of them."""
    return [0.0] * torch.compiler.is_exporting()


@functools.cache
def _encoded(text: str, fast_math: bool, interpreter: bool) -> str:
    *_, function = parse(text).ops
    function.detach()
    translation = Translation(ModuleOp([function]), [], [], [], [], {})
    return ops.encode(translation, ops.Options(fast_math=fast_math, interpreter=interpreter))

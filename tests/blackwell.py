"""Programs that between them use each node and each kind of operand of the kernels for Blackwell."""

from geometries import case
from microscaled import linear

EVERY_NODE = """epi.func @f(%x: tensor<B x M x K x bf16>, %w: tensor<K x N x bf16>, %r: tensor<M x N x bf16>,
        %b: tensor<N x bf16>, %c: tensor<B x M x 1 x f32>, %alpha: f32, %ids: tensor<M x i64>,
        %table: tensor<7 x N x f16>) {
  %acc = epi.matmul %x, %w
  %scaled = epi.mul %acc, %alpha
  %z = epi.add %scaled, %b
  %act = epi.relu %z
  %weighted = epi.mul %act, %c
  %sum = epi.add %weighted, %r
  %rows = epi.gather %table, %ids
  %all = epi.add %sum, %rows
  %column = epi.iota %acc {axis = 2}
  %ramp = epi.mul %all, %column
  %y = epi.cast %ramp {to = bf16}
  %q = epi.cast %z {to = f8E4M3FN}
  epi.return %y, %q
}"""
MANY_TENSORS = case(
    "%y0 = neg %acc;"
    + "".join(f"%y{i + 1} = add %y{i}, %r{i};" for i in range(6))
    + "return %y1, %y2, %y3, %y4, %y5, %y6",
    arguments="".join(f", %r{i}: tensor<M x N x f32>" for i in range(6)),
).text
NVFP4_SUMS = linear("nvfp4", "blocked", "B x ", epilogue='%y = epi.reduce %acc {kind = "sum", axes = [2]}')
"""All batches share the weights, and a row kernel follows."""


def product(a, b, attributes="", x="M x K", w="N x K"):
    """`x` and `w` say how the operands are stored."""
    return f"""epi.func @f(%x: tensor<{x} x {a}>, %w: tensor<{w} x {b}>) {{
      %xt = epi.transpose %x
      %wt = epi.transpose %w
      %y = epi.matmul {"%x" if x == "M x K" else "%xt"}, {"%w" if w == "K x N" else "%wt"} {attributes}
      epi.return %y
    }}"""


DENSE = {
    "f16, transposed": product("f16", "f16", x="K x M", w="K x N"),
    "tf32": product("f32", "f32", '{precision = "tf32"}'),
    "mixed fp8": product("f8E5M2", "f8E4M3FN"),
    "bytes": product("i8", "i8"),
}

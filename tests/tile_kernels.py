"""Programs for the tile kernel, for the emulator and for a GPU alike."""

import re
from pathlib import Path

from fgc.compiler import parse
from fgc.dialects import epi
from programs import FEATURES, random_program

BLOCK_CASTS = (Path(__file__).parents[1] / "examples" / "fp8_casts.mlir").read_text()


def in_tiles(arguments, body, rows="M"):
    """`body` has `%v`, which is the first argument as a matrix."""
    return f"""
    epi.func @tiles({arguments}) {{
      %one = epi.cast 1.0 {{to = f8E4M3FN}}
      %a = epi.broadcast %one : tensor<{rows} x 0 x f8E4M3FN>
      %b = epi.broadcast %one : tensor<0 x N x f8E4M3FN>
      %zeros = epi.matmul %a, %b
      %matrix = epi.reshape %x : tensor<{rows} x N x bf16>
      %v = epi.sub %matrix, %zeros
      {body.replace("; ", chr(10))}
    }}"""


_X = "%x: tensor<M x N x bf16>"
SCALED_CASTS = in_tiles(
    "%x: tensor<B x M x N x bf16>, %r: tensor<B x 1 x 1 x f32>, %c: tensor<N x f32>",
    """%whole = epi.reshape %v : tensor<B x M x N x f32>; %p = epi.mul %whole, %r
    %q = epi.cast %p {to = f8E5M2}; %s = epi.mul %v, %c; %t = epi.transpose %s
    %qt = epi.cast %t {to = f8E4M3FN}; epi.return %q, %qt""",
    rows="B*M",
)
BOTH_REDUCTIONS = in_tiles(
    _X,
    """%e = epi.sub %v, 9.0; %rows = epi.reduce %e {kind = "max", axes = [1]}
    %columns = epi.reduce %e {kind = "sum", axes = [0]}; epi.return %rows, %columns""",
)
SQUARES = in_tiles(
    _X,
    """%g = epi.reshape %v : tensor<M/128 x 128 x N/64 x 64 x f32>
    %top = epi.reduce %g {kind = "max", axes = [1, 3]}; %d = epi.sub %g, %top
    %h = epi.reshape %v : tensor<M/4 x 4 x N x f32>; %low = epi.reduce %h {kind = "argmin", axes = [1]}
    %y = epi.cast %d {to = bf16}; epi.return %y, %top, %low""",
)

CASES = {
    "block casts": (BLOCK_CASTS, {"M": 256, "N": 128}),
    "scaled casts": (SCALED_CASTS, {"B": 2, "M": 72, "N": 40}),
    "scaled casts, ragged": (SCALED_CASTS, {"B": 3, "M": 44, "N": 21}),
    "both reductions": (BOTH_REDUCTIONS, {"M": 136, "N": 152}),
    "both reductions, ragged": (BOTH_REDUCTIONS, {"M": 131, "N": 7}),
    "squares": (SQUARES, {"M": 128, "N": 192}),
}
"""By name: the program and its sizes."""


def random_in_tiles(seed, most):
    """A random epilogue whose matmul has become an argument. None if that matmul is not of two matrices."""
    features = [("pointwise", "reduce"), ("pointwise", "reduce", "cut", "composite"), FEATURES][seed % 3]
    text, sizes, fast_math = random_program(seed, features, most)
    first = next(op for op in parse(text).ops.first.body.ops if isinstance(op, epi.MatmulLikeOp))
    if not isinstance(first, epi.MatmulOp) or len(shape := first.result.type.shape) != 2:
        return None
    rows, columns = shape
    lines = [
        "%one = epi.cast 1.0 {to = f8E4M3FN}",
        f"%a = epi.broadcast %one : tensor<{rows} x 0 x f8E4M3FN>",
        f"%b = epi.broadcast %one : tensor<0 x {columns} x f8E4M3FN>",
        "%zeros = epi.matmul %a, %b",
        r"\1 = epi.sub %matrix, %zeros",
    ]
    text = re.sub(r"(%\w+) = epi.matmul .*", "\n  ".join(lines), text, count=1)
    return text.replace("(", f"(%matrix: tensor<{rows} x {columns} x bf16>, ", 1), sizes, fast_math

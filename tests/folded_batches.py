"""GEMMs whose batch folds into M, although some of their inputs tell the batches or the positions apart."""

_HEAD = "%x: tensor<B x S x K x bf16>, %w: tensor<N x K x bf16>"

FOLDED = {
    "a gate and a position table": f"""
epi.func @f({_HEAD}, %gate: tensor<B x 1 x N x bf16>, %table: tensor<S x N x bf16>,
            %r: tensor<B x S x N x bf16>, %keep: tensor<B x 1 x 1 x f32>, %mask: tensor<S x 1 x i1>) {{
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %gated = epi.mul %acc, %gate
  %placed = epi.add %gated, %table
  %dropped = epi.mul %placed, %keep
  %h = epi.add %dropped, %r
  %masked = epi.select %mask, %h, 0.0
  %y = epi.cast %masked {{to = bf16}}
  epi.return %y
}}""",
    "halves, modulated after a norm": f"""
epi.func @f({_HEAD}, %both: tensor<B x 1 x N x f32>, %shift: tensor<B x 1 x N/2 x i8>,
            %cos: tensor<S x N/2 x f32>) {{
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %scaled = epi.mul %acc, %both
  %a, %b = epi.split %scaled {{axis = 2}}
  %turned = epi.mul %a, %cos
  %h = epi.add %turned, %b
  %g = epi.reshape %h : tensor<B x S x N/6 x 3 x f32>
  %top = epi.reduce %g {{kind = "max", axes = [3]}}
  %d = epi.sub %g, %top
  %flat = epi.reshape %d : tensor<B x S x N/2 x f32>
  %y = epi.add %flat, %shift
  %sums = epi.reduce %y {{kind = "sum", axes = [2]}}
  epi.return %y, %sums
}}""",
}
SIZES = [
    {"B": b, "S": s, "N": n, "K": 40}
    for b, s, n in [(19, 16, 288), (2, 512, 192), (3, 197, 264), (41, 5, 198), (150, 1, 96), (1, 77, 6)]
]
"""Tiles lie within one batch, span two, or span more batches than a warp has rows."""

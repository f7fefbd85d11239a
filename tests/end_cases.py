"""Gathers, sums, ranges and scatters under pinned schedules, for the emulator and for a GPU alike."""

from pathlib import Path
from typing import NamedTuple

from fgc.compiler.driver.shapes import size_names
from fgc.compiler.syntax.parser import epi_function, parse

EXAMPLES = Path(__file__).parents[1] / "examples"
LORA, MOE_GATHER, MOE_COMBINE, QKV, NORM_LINEAR = (
    (EXAMPLES / f"{name}.mlir").read_text()
    for name in ("lora", "moe_gather", "moe_combine", "qkv", "norm_linear")
)

for _real, _small in (("6144", "896"), ("x 48 x", "x 7 x"), ("32, 8, 8", "3, 2, 2"), ("x 8 x", "x 2 x")):
    QKV = QKV.replace(_real, _small)

GATHERED_WGRAD = """
epi.func @wgrad(%dy: tensor<T x N x bf16>, %x: tensor<T x D x bf16>, %token: tensor<K x i64>,
                %ends: tensor<G x i32>) {
  %left = epi.gather %dy, %token
  %right = epi.gather %x, %token
  %a = epi.transpose %left
  %dw = epi.grouped_matmul %a, %right, %ends
  epi.return %dw
}"""

GATHERED_FP8 = """
epi.func @fp8(%x: tensor<T x K x f8E4M3FN>, %token: tensor<M x i32>, %w: tensor<N x K x f8E4M3FN>,
              %sa: tensor<M x ceildiv(K, 128) x f32>, %sb: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>) {
  %rows = epi.gather %x, %token
  %wt = epi.transpose %w
  %y = epi.scaled_matmul %rows, %wt, %sa, %sb {block_a = [1, 128], block_b = [128, 128]}
  epi.return %y
}"""

THREE_TERMS = """
epi.func @dx(%dq: tensor<T x K x bf16>, %token: tensor<M x i32>, %wq: tensor<K x N x bf16>,
             %dk: tensor<M x R x bf16>, %wk: tensor<R x N x bf16>,
             %dv: tensor<M x D x bf16>, %wv: tensor<D x N x bf16>, %s: f32) {
  %rows = epi.gather %dq, %token
  %q = epi.matmul %rows, %wq
  %k = epi.matmul %dk, %wk
  %v = epi.matmul %dv, %wv
  %scaled = epi.mul %s, %k
  %two = epi.sub %q, %scaled
  %dx = epi.add %two, %v
  epi.return %dx
}"""

BLOCK_SCALED_TERMS = """
epi.func @dx(%g: tensor<M x K x f8E5M2>, %wg: tensor<N x K x f8E4M3FN>,
             %sg: tensor<M x ceildiv(K, 128) x f32>, %tg: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>,
             %u: tensor<M x R x f8E5M2>, %wu: tensor<N x R x f8E4M3FN>,
             %su: tensor<ceildiv(R, 128) x M x f32>, %tu: tensor<ceildiv(R, 128) x ceildiv(N, 128) x f32>) {
  %bg = epi.transpose %wg
  %gate = epi.scaled_matmul %g, %bg, %sg, %tg {block_a = [1, 128], block_b = [128, 128]}
  %bu = epi.transpose %wu
  %sut = epi.transpose %su
  %up = epi.scaled_matmul %u, %bu, %sut, %tu {block_a = [1, 128], block_b = [128, 128]}
  %dx = epi.add %gate, %up
  epi.return %dx
}"""


def factored_terms(rows, columns):
    """Three fp8 terms, whose scales have so many rows and columns. The sum has the tokens in two axes."""
    terms = [
        f"""
  %b{k} = epi.transpose %w{k}
  %p{k} = epi.matmul %a{k}, %b{k}
  %s{k} = epi.mul %sa{k}, %sb{k}
  %q{k} = epi.mul %p{k}, %{"s" if rows != "1" else "sa"}{k}
  %r{k} = epi.mul %q{k}, {"1.0" if rows != "1" else f"%sb{k}"}
  %t{k} = epi.reshape %r{k} : tensor<2 x M/2 x N x f32>"""
        for k in "KRD"
    ]
    arguments = (
        f"%a{k}: tensor<M x {k} x f8E4M3FN>, %w{k}: tensor<N x {k} x f8E4M3FN>, "
        f"%sa{k}: tensor<{rows} x 1 x f32>, %sb{k}: tensor<1 x {columns} x f32>"
        for k in "KRD"
    )
    return f"""epi.func @dx({", ".join(arguments)}) {{{"".join(terms)}
  %two = epi.add %tK, %tR
  %dx = epi.add %two, %tD
  epi.return %dx
}}"""


RANGES = """
epi.func @ranges(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>,
                 %slot: tensor<M x i32>, %cache: tensor<S x R x f32>) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %left, %right = epi.split %z {axis = 1, sizes = [N - R, R]}
  %y = epi.relu %left
  %updated = epi.scatter %cache, %slot, %right
  epi.return %y, %updated
}"""


class Case(NamedTuple):
    """`padding` follows each row of each argument."""

    text: str
    schedule: dict
    sizes: dict = {}  # noqa: RUF012
    padding: int = 0

    @property
    def all_sizes(self):
        return {"M": 140, "N": 64, "K": 200, "D": 72, "R": 24, "G": 3, "S": 150, "T": 50} | self.sizes

    def scaled(self, names, factor):
        """The sizes that the program has, some of them larger."""
        own = size_names(epi_function(parse(self.text), None))
        return {name: self.all_sizes[name] * (factor if name in names else 1) for name in own}


_SMALL = {"tile_m": 64, "tile_n": 64, "stages": 3}
_SM80 = _SMALL | {"mainloop": "mma_sync"}
_SWAPPED = {"swap": True, "tile_m": 16, "tile_n": 64}
_FP8 = {"M": 70, "N": 144, "K": 272, "R": 400, "D": 48}
CASES = {
    "gather, ping-pong": Case(MOE_GATHER, _SMALL | {"pingpong": True}),
    "gather, multicast B": Case(MOE_GATHER, _SMALL | {"cluster_m": 2}, {"K": 72}),
    "gather, unaligned": Case(MOE_GATHER, _SMALL, {"M": 40, "K": 70}, padding=1),
    "gather, no rows": Case(MOE_GATHER, _SWAPPED | {"tile_n": 128}, {"M": 20, "T": 0}),
    "gather, SM80": Case(MOE_GATHER, _SM80, {"M": 70}),
    "gather along K": Case(GATHERED_WGRAD, _SMALL),
    "gather along K, unaligned": Case(GATHERED_WGRAD, _SMALL, {"K": 70, "N": 30, "D": 20, "G": 2}, padding=1),
    "gather along K, SM80": Case(GATHERED_WGRAD, _SM80, {"D": 44}, padding=4 + 8),
    "gather, block scales": Case(GATHERED_FP8, _SMALL, {"K": 272}),
    "sum, stream-K": Case(THREE_TERMS, _SMALL | {"stream_k": True, "pingpong": True}, {"R": 600}),
    "sum, split-K": Case(THREE_TERMS, _SWAPPED | {"split_k": 4}, {"M": 20, "R": 200}),
    "sum, empty terms": Case(THREE_TERMS, _SMALL, {"M": 70, "R": 0, "K": 0}),
    "sum, SM80": Case(THREE_TERMS, _SM80, {"M": 70}),
    "fp8 sum, blocks": Case(BLOCK_SCALED_TERMS, _SMALL | {"stream_k": True, "pingpong": True}, _FP8),
    "fp8 sum, unstaged": Case(BLOCK_SCALED_TERMS, _SMALL | {"staged_scales": False, "split_k": 4}, _FP8),
    "fp8 sum, SM80": Case(BLOCK_SCALED_TERMS, _SM80, _FP8 | {"M": 20, "N": 64}),
    "fp8 sum, tensor scales": Case(factored_terms("1", "1"), _SMALL, _FP8 | {"R": 0}),
    "fp8 sum, row scales": Case(factored_terms("M", "N"), _SMALL | {"cluster_m": 2}, _FP8),
    "LoRA, dynamic": Case(LORA, {"tile_m": 64, "dynamic": True, "cluster_m": 2}, {"R": 4}),
    "ranges": Case(RANGES, _SMALL | {"pingpong": True}, {"N": 216}),
    "ranges, one empty": Case(RANGES, _SMALL | {"cluster_n": 2}, {"M": 30, "N": 24}),
    "ranges, SM80": Case(RANGES, _SM80, {"M": 30, "N": 93, "R": 18}),
    "QKV, decoding": Case(QKV, {"swap": True, "tile_m": 16, "split_k": 2}, {"M": 9, "S": 12}),
    "scatter-add": Case(MOE_COMBINE, _SMALL, {"M": 300, "N": 264, "K": 16, "T": 9}),
}


_HEAD = """
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %d: tensor<S x N x f32>,
            %i: tensor<M x i32>, %at: i64) {
  %z = epi.matmul %x, %w
  %top = epi.reduce %z {kind = "max", axes = [0]}
"""
_BODIES = {
    "twice": """%a = epi.scatter %d, %i, %z; %b = epi.scatter %a, %i, %z {combine = "add"}
        epi.return %b, %a, %b""",
    "reduced": """%a = epi.scatter %d, %i, %z; %b = epi.reduce %a {kind = "max", axes = [1]}
        epi.return %b""",
    "multiplied": """%h = epi.cast %z {to = bf16}; %e = epi.cast %d {to = bf16}; %a = epi.scatter %e, %i, %h
        %wt = epi.transpose %w; %y = epi.matmul %a, %wt; epi.return %y""",
    "into its own rows": "%n = epi.neg %z; %a = epi.scatter %z, %i, %n; epi.return %a",
    "index from the GEMM": """%k = epi.reduce %z {kind = "all", axes = [1]}
        %j = epi.reshape %k : tensor<M x i1>; %sum = epi.add %i, %j; %a = epi.scatter %d, %sum, %z
        epi.return %a""",
    "host index": "%row = epi.reshape %top : tensor<N x f32>; %a = epi.scatter %d, %at, %row; epi.return %a",
    "one row": "%a = epi.scatter %top, %i, %z; epi.return %a",
    "masks": """%m = epi.cmp %z, 0.0 {pred = "gt"}; %e = epi.cmp %d, 0.0 {pred = "gt"}
        %a = epi.scatter %e, %i, %m; epi.return %a""",
    "fp4": """%q = epi.cast %z {to = f4E2M1FN}; %e = epi.cast %d {to = f4E2M1FN}
        %a = epi.scatter %e, %i, %q; epi.return %a""",
    "computed scale": """%s = epi.recip %at; %y = epi.neg %x; %h = epi.cast %y {to = bf16}
        %p = epi.matmul %h, %w; %q = epi.matmul %x, %w; %t = epi.mul %p, %s; %u = epi.add %q, %t
        %a = epi.scatter %d, %i, %u {combine = "add"}; epi.return %a""",
}
SCATTER_CORNERS = {name: _HEAD + body.replace("; ", "\n") + "\n}" for name, body in _BODIES.items()}

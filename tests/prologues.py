"""Programs whose operands have prologues: random ones, and the examples under pinned schedules."""

import random
import re

from end_cases import EXAMPLES, NORM_LINEAR, Case
from fgc.dialects.core.dims import Dim
from fgc.dialects.core.types import Element, TensorType
from fused_ends import B, G, Generator, M, N
from programs import Program

K, R = Dim.of("K"), Dim.of("R")
FORMATS = ["w4a16", "w8a16", "gptq", "nf4", "w8a16_block", "nvfp4_weights", "w4a16_swiglu", "moe_mxfp4"]
TEXTS = {name: (EXAMPLES / f"{name}.mlir").read_text() for name in FORMATS}
GATHERED = (
    TEXTS["moe_mxfp4"]
    .replace("%x: tensor<M x K x bf16>", "%rows: tensor<T x K x bf16>, %token: tensor<M x i32>")
    .replace("  %acc =", "  %x = epi.gather %rows, %token\n  %acc =")
)
SIGNED = """epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K/64 x 64 x i4>,
    %s: tensor<N x K/64 x 1 x bf16>) {
  %scaled = epi.mul %w, %s
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  epi.return %acc
}"""
QLORA = (
    TEXTS["nf4"]
    .replace("%table:", "%a: tensor<R x K x bf16>, %b: tensor<N x R x bf16>, %table:")
    .replace(
        "  %y = epi.cast %acc",
        """  %at = epi.transpose %a
  %bt = epi.transpose %b
  %xa = epi.matmul %x, %at
  %down = epi.cast %xa {to = bf16}
  %delta = epi.matmul %down, %bt
  %twice = epi.mul %delta, 2.0
  %sum = epi.add %twice, %acc
  %y = epi.cast %sum""",
    )
)
ADAPTED = re.sub(r"  %(at|xa|down) = .*\n", "", QLORA).replace("%a: tensor<R x K", "%down: tensor<M x R")
ADAPTED_EXPERTS = """epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<G x N x K x i8>,
    %down: tensor<M x R x bf16>, %b: tensor<G x N x R x bf16>, %ends: tensor<G x i32>) {
  %wide = epi.cast %w {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.grouped_matmul %x, %wt, %ends
  %bt = epi.transpose %b
  %delta = epi.grouped_matmul %down, %bt, %ends
  %sum = epi.add %delta, %acc
  epi.return %sum
}"""
LARGE_TABLE = TEXTS["nf4"].replace("tensor<16 x f32>", "tensor<S x f32>")


def in_parts(name, first, second):
    """An example whose result is split into parts of these sizes."""
    text = re.sub(r"\bN\b", str(first + second), TEXTS[name])
    split = f"%first, %second = epi.split %y {{axis = 1, sizes = [{first}, {second}]}}"
    return text.replace("epi.return %y", f"{split}\n  epi.return %first, %second")


_SM80 = {"mainloop": "mma_sync"}
_ONE = {"split_k": 1, "stream_k": False, "stages": 3}
CASES = {
    "a helper": Case(
        TEXTS["gptq"], {"tile_m": 32, "tile_n": 64, "pingpong": False} | _ONE, {"M": 20, "N": 328, "K": 640}
    ),
    "a helper, experts": Case(
        TEXTS["moe_mxfp4"], {"tile_m": 16, "tile_n": 128, "pingpong": False}, {"M": 12, "K": 352}
    ),
    "two warpgroups": Case(
        TEXTS["w4a16"], {"tile_m": 16, "tile_n": 128} | _ONE, {"M": 20, "N": 136, "K": 384}
    ),
    "three warpgroups": Case(
        TEXTS["gptq"], {"tile_m": 48, "tile_n": 192} | _ONE, {"M": 9, "N": 200, "K": 128}
    ),
    "two Bs, tall": Case(TEXTS["w4a16_swiglu"], {"tile_m": 80, "tile_n": 256}, {"M": 90, "N": 200, "K": 96}),
    "interleaved": Case(
        TEXTS["w4a16_swiglu"], {"tile_m": 96, "tile_n": 128, "split_k": 2}, {"M": 90, "N": 200, "K": 160}
    ),
    "interleaved experts": Case(
        TEXTS["moe_mxfp4"], {"tile_m": 32, "tile_n": 192} | _ONE, {"M": 40, "K": 352}
    ),
    "tall, deep stages": Case(
        TEXTS["w4a16"], {"tile_m": 176, "tile_n": 192} | _ONE, {"M": 20, "N": 40, "K": 384}
    ),
    "two Bs, deep stages": Case(
        TEXTS["w4a16_swiglu"], {"tile_m": 128, "tile_n": 256} | _ONE, {"M": 20, "N": 24, "K": 160}
    ),
    "the thinnest, three warpgroups": Case(
        TEXTS["w4a16"], {"tile_m": 16, "tile_n": 192, "split_k": 2}, {"M": 3, "N": 200, "K": 640}
    ),
    "split experts": Case(TEXTS["moe_mxfp4"], {"tile_m": 16, "split_k": 2}, {"M": 12, "K": 608}),
    "few rows, round the stages": Case(
        TEXTS["moe_mxfp4"], {"tile_m": 16, "tile_n": 256, "stages": 5}, {"M": 11, "N": 40, "K": 1440, "G": 2}
    ),
    "few rows, two stages": Case(
        SIGNED, {"tile_m": 32, "tile_n": 192} | _ONE | {"stages": 2}, {"M": 3, "N": 21, "K": 1344}
    ),
    "no tensor map": Case(
        TEXTS["w4a16"], {"tile_m": 16, "tile_n": 128} | _ONE, {"M": 2, "N": 30, "K": 640}, padding=8
    ),
    "split-K": Case(TEXTS["nf4"], {"tile_m": 16, "tile_n": 64, "split_k": 4}, {"M": 3, "K": 576}),
    "stream-K": Case(TEXTS["w8a16"], {"tile_m": 64, "tile_n": 64, "stream_k": True}, {"M": 30, "K": 1100}),
    "ping-pong": Case(TEXTS["w8a16_block"], {"tile_m": 32, "pingpong": True} | _ONE, {"N": 128, "K": 128}),
    "multicast": Case(
        TEXTS["nvfp4_weights"], {"tile_m": 32, "tile_n": 64, "cluster_n": 2}, {"M": 40, "K": 80}
    ),
    "unaligned": Case(TEXTS["w4a16_swiglu"], {"tile_m": 16}, {"M": 5, "N": 46, "K": 160}, padding=1),
    "i4": Case(SIGNED, {"tile_m": 16, "tile_n": 128, "pingpong": False} | _ONE, {"M": 7, "N": 140, "K": 576}),
    "unequal parts": Case(in_parts("w4a16", 75, 20), {"tile_m": 16, "split_k": 1}, {"M": 5, "K": 384}),
    "an addend": Case(ADAPTED, {"tile_m": 16, "tile_n": 128, "split_k": 2}, {"M": 9, "K": 320, "R": 136}),
    "an addend, experts": Case(ADAPTED_EXPERTS, {"tile_m": 16, "tile_n": 128}, {"M": 1, "K": 256, "G": 2}),
    "no K": Case(TEXTS["w4a16"], {"tile_m": 16}, {"M": 5, "K": 0}),
    "experts": Case(TEXTS["moe_mxfp4"], {"tile_m": 16}, {"M": 30, "K": 96}),
    "gathered experts": Case(GATHERED, {"tile_m": 16}, {"M": 30, "K": 288}),
    "gathered, long K": Case(GATHERED, {"tile_m": 96, "tile_n": 128} | _ONE, {"M": 9, "N": 32, "K": 544}),
    "sums": Case(NORM_LINEAR, {"tile_m": 64, "tile_n": 32}, {"M": 70}),
    "sums, two MMAs": Case(NORM_LINEAR, {"tile_m": 128, "pingpong": True}, {"N": 24, "K": 70}),
    "SM80": Case(TEXTS["gptq"], _SM80 | {"tile_m": 32, "tile_n": 96, "warps_n": 2}, {"M": 40, "K": 256}),
    "SM80, ragged K": Case(GATHERED, _SM80 | {"stage_depth": 128}, {"M": 30, "K": 96}, padding=3),
    "SM80, an addend": Case(ADAPTED, _SM80 | {"tile_m": 32}, {"M": 9, "K": 128, "R": 24}),
    "SM80, sums": Case(NORM_LINEAR, _SM80, {"M": 40, "K": 128}),
}


def random_prologue(seed, most=150):
    """`most` limits the sizes. The program wants `few_rows`."""
    writer = _Generator(rng := random.Random(seed))
    results, sizes = writer.results(), {}
    for name in writer.size_names():
        size = rng.randint(1, 3) if name in "GB" else rng.randint(1, most * (4 if name == "K" else 1))
        sizes[name] = size + -size % writer.multiples.get(name, 1)
    return Program(writer.text(results, {}), sizes, writer.fast_math)


class _Generator(Generator):
    """An operand is stored as `[..., rows, K]` or as `[..., K, rows]`, and packed along either axis."""

    def __init__(self, rng):
        super().__init__(rng)
        self.kind, self.element = rng.choice(["dense", "dense", "batched", "m"]), rng.choice(["bf16", "f16"])
        self.ends = [self.argument("i32", [G])] if self.kind == "m" else []
        self.argument("f32", [M, N, K])  # so that each has a value

    def _grouped(self, x, axis, length):
        """With an axis cut into runs, or else with an axis of 1 after it."""
        shape = list(x.shape)
        shape[axis : axis + 1] = shape[axis] / length, Dim.of(length)
        return self.reshape(x, shape)

    def _unpacked(self, shape, element, bits):
        rng = self.rng
        axis = shape.index(K) if rng.random() < 0.6 else len(shape) - rng.choice([1, 2])
        count = Element[element].bits // bits
        assert self.divides(shape[axis], count)
        words = self._grouped(
            self.argument(element, [x / count if i == axis else x for i, x in enumerate(shape)]), axis, 1
        )
        if count == 2 and rng.random() < 0.7:
            fields = [self.op("and", words, 15), self.op("shr", words, 4)]
            return self.reshape(self.op("concat", *rng.sample(fields, 2), axis=axis + 1), shape)
        places = TensorType.of(Element.i32, [Dim.of(count), *[Dim.of(1)] * (len(shape) - axis - 1)])
        place = self.op("iota", self._write("broadcast", [0], {}, places)[0], axis=0)
        if rng.random() < 0.3:
            top = self.op("shl", words, self.op("sub", 32 - bits, self.op("mul", place, bits)))
            return self.reshape(self.op("shr", top, 32 - bits), shape)
        shifted = self.op("shr", words, self.op("mul", place, bits))
        return self.reshape(self.op("and", shifted, 2**bits - 1), shape)

    def _codes(self, shape):
        rng = self.rng
        match rng.choice(["bytes", "bytes", "words", "words", "plain", "plain", "table"]):
            case "bytes":
                return self._unpacked(shape, rng.choice(["ui8", "i8"]), rng.choice([2, 4, 4]))
            case "words":
                return self._unpacked(shape, "i32", rng.choice([2, 4, 4, 8]))
            case "table":
                table = self.argument(rng.choice([self.element, "f32"]), [Dim.of(rng.choice([16, 16, 11]))])
                return self.op("gather", table, self._unpacked(shape, "ui8", 4))
            case _:
                element = rng.choice(["i8", "ui8", "f8E4M3FN", "f8E5M2", "f4E2M1FN", "i4", "ui4", "i1"])
                assert not Element[element].is_packed or self.divides(shape[-1], 2)
                return self.argument(element, shape)

    def _by_blocks(self, name, x, elements):
        """Applies a value for each block. That is one row or several, by some of K, all of it or one k."""
        rng, (*leading, down, across) = self.rng, x.shape
        runs = {K: rng.choice([16, 32, 64, 128, 48, 2, 1, None])}
        other = rng.choice([1, 1, 1, 8, 32, 24, None]) if runs[K] not in (1, 2) else None
        blocks, own = list(leading), list(leading) if rng.random() < 0.8 else [Dim.of(1)] * len(leading)
        for size in (down, across):
            run = runs.get(size, other)
            run = Dim.of(run) if run and self.divides(size, run) else size
            blocks += [size / run, run]
            own += [size / run, Dim.of(1)]
        stored, element = own[:-4] + own[-4::2], rng.choice(elements)
        if rng.random() < 0.3:
            values = self.op("transpose", self.argument(element, [*stored[:-2], *stored[:-3:-1]]))
        else:
            values = self.argument(element, stored)
        values = self.op("and", values, 15) if element == "i32" else values
        return self.reshape(self.op(name, self.reshape(x, blocks), self.reshape(values, own)), x.shape)

    def dequantised(self, leading, rows, k_last):
        rng = self.rng
        x = self._codes([*leading, rows, K] if k_last else [*leading, K, rows])
        match rng.choice(["none", "constant", "zeros"]):
            case "constant":
                x = self.op(rng.choice(["sub", "add"]), x, rng.choice([8, 8.0, 7.5, 200]))
            case "zeros":
                x = self._by_blocks("sub", x, ["i32", "ui8", self.element])
        if rng.random() < 0.2:
            x = self.op("cast", x, to=Element[self.element])
        if rng.random() < 0.85:
            x = self._by_blocks("mul", x, [self.element] * 3 + ["f32", "f8E4M3FN", "f8E8M0FNU"])
        return self.op("cast", x, to=Element[self.element])

    def results(self):
        rng, batch, groups = self.rng, [B] * (self.kind == "batched"), [G] * (self.kind == "m")
        name, k_last = "grouped_matmul" if self.ends else "matmul", rng.random() < 0.7
        if rng.random() < 0.25:
            a = self.dequantised(batch, M, True) if rng.random() < 0.4 else self.left(K)
            products = [self.product(a, N) for _ in range(rng.choice([1, 1, 2]))]
        else:
            a, products = self.matrix(M, K, batch, gathers=True), []
            for _ in range(rng.choice([1, 1, 1, 2])):
                b = self.dequantised(groups + batch * (rng.random() < 0.3), N, k_last)
                products.append(self.op(name, a, self.op("transpose", b) if k_last else b, *self.ends))
        if len(products) == 1 and rng.random() < 0.25:
            low, b = self.matrix(M, R, batch, gathers=True), self.argument(self.element, [*groups, N, R])
            delta = self.op(name, low, self.op("transpose", b), *self.ends)
            products = [self.op("add", products[0], rng.choice([delta, self.op("mul", delta, 0.5)]))]
        product = self.op("mul", *products) if len(products) > 1 else products[0]
        return [self.op("cast", self.epilogue(product), to=Element.f32)]

    def left(self, depth):
        self.element, self.fast_math = "bf16", True
        return super().left(depth)

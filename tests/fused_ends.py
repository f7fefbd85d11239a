"""Random programs that mix gathers, slices, sums of GEMMs, norms and scatters, and their fusion passes."""

import random

import numpy as np
from fgc.compiler import parse, run_pipeline
from fgc.compiler.inputs import random_inputs, recipes
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects.core.dims import Dim
from fgc.dialects.core.types import Element
from program_writer import Writer
from programs import Program

M, N, G, B = map(Dim.of, "MNGB")


def fused(text, arch="sm_90a", backend="cutedsl", fast_math=False, few_rows=False):
    """The program as far as `join-gemms`. Its operands then stay fused, whatever is pinned."""
    passes = ["decompose,canonicalize,cse", *["move-row-scales"] * fast_math]
    passes += [f"fuse-prologues{{few_rows={str(few_rows).lower()}}}", "hoist-slices"]
    passes += ["sum-matmuls,fuse-operands,analyze-broadcast,group-local-reduce"]
    passes += [
        f"contract-outputs{{before_join={str(backend != 'evt').lower()}}},convert-epi-to-tile,join-gemms"
    ]
    run_pipeline(
        module := parse(text), ",".join([f"set-target{{target={arch}, backend={backend}}}", *passes])
    )
    return module


def awkward_inputs(module, sizes, seed):
    """Some indices are out of range, on either side, and some groups end early."""
    args, rng = random_inputs(module, sizes, seed), np.random.default_rng(seed)
    for arg, recipe in zip(args, recipes(epi_function(module, None), sizes), strict=True):
        if "index" in recipe.kind and not recipe.on_host:
            wrong = [-1, recipe.extent, -(2**31), 2**32 + 1 if arg.itemsize == 8 else 2**31 - 1]
            arg[...] = np.where(rng.random(arg.shape) < 0.15, rng.choice(wrong, arg.shape), arg)
        elif recipe.kind == "ends" and seed % 2:
            arg[...] = arg * 0.8
    return args


def random_ends(seed, most=150):
    """`most` limits the sizes."""
    writer = Generator(random.Random(seed))
    results = writer.results()
    rng, sizes = writer.rng, {}
    for name in writer.size_names():
        size = (
            rng.randint(1, 3)
            if name in "GB"
            else rng.choice([rng.randint(1, most), 8 * rng.randint(1, most // 8)])
        )
        sizes[name] = -(-size // writer.multiples.get(name, 1)) * writer.multiples.get(name, 1)
    return Program(writer.text(results, {}), sizes, writer.fast_math)


class Generator(Writer):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.fast_math = rng, rng.random() < 0.25
        self.kind = rng.choice(["dense", "dense", "batched", "m", "m", "k"])
        self.element = rng.choice(["bf16"] * 5 + ["f16", "f32", "f8E4M3FN"])
        self.k_major = rng.random() < 0.7 and self.kind != "k"
        self.ends = [self.argument("i32", [G])] if self.kind in "mk" else []

    def size(self):
        return Dim.of(f"D{len(self.arguments)}")

    def index(self, shape):
        return self.argument(self.rng.choice(["i32", "i64"]), shape)

    def matrix(self, rows, columns, leading=(), gathers=False):
        """An argument, a slice of one, or some of its rows."""
        draw = self.rng.random()
        if gathers and not leading and draw < 0.5:
            self.argument("f32", [rows])  # so that it has a value
            return self.op("gather", self.argument(self.element, [self.size(), columns]), self.index([rows]))
        if draw > 0.8 and not rows.as_sum and not columns.as_sum:
            axis, start, shape = (
                self.rng.choice([-1, -2]),
                self.rng.choice([3, 8, 16]),
                [*leading, rows, columns],
            )
            self.argument("f32", shape[-2:])
            stop, shape[axis] = shape[axis] + start, shape[axis] + start + 8
            return self.op("slice", self.argument(self.element, shape), axis=axis, start=start, stop=stop)
        return self.argument(self.element, [*leading, rows, columns])

    def left(self, depth):
        if self.kind == "k":
            return self.op("transpose", self.matrix(depth, M, gathers=True))
        a = self.matrix(M, depth, [B] * (self.kind == "batched"), gathers=True)
        if self.fast_math and self.element == "bf16":
            power = self.op("reduce", self.op("mul", a, a), kind="mean", axes=(-1,))
            unit = self.op("mul", a, self.op("rsqrt", self.op("add", power, 0.01)))
            a = self.op("cast", self.op("mul", unit, self.argument("bf16", [depth])), to=Element.bf16)
        return a

    def product(self, a, columns):
        depth, leading = a.shape[-1], [G] * (self.kind == "m")
        if self.k_major:
            b = self.op("transpose", self.matrix(columns, depth, leading))
        else:
            b = self.matrix(depth, columns, leading, gathers=True)
        precision = "tf32" if self.element == "f32" else None
        return self.op("grouped_matmul" if self.ends else "matmul", a, b, *self.ends, precision=precision)

    def total(self, a, columns):
        rng, total = self.rng, self.product(a, columns)
        for _ in range(rng.choice([0, 0, 1, 1, 2]) * (self.kind != "k")):
            if rng.random() < 0.3:
                total = self.op("add", total, self.argument("bf16", [columns]))
            term = self.product(self.left(self.size()), columns)
            scales = [
                lambda: None,
                lambda: 0.75,
                lambda: self.host_scalar("f32"),
                lambda: self.argument("bf16", []),
            ]
            if scale := rng.choice(scales)():
                term = self.op("mul", *rng.sample([term, scale], 2))
            total = self.op(rng.choice(["add", "add", "sub"]), *rng.sample([total, term], 2))
        return total

    def ranges(self):
        rng, a = self.rng, self.left(Dim.of("K"))
        widths = [Dim.of(name) for name in "NUV"[: rng.choice([1, 1, 2, 3])]]
        if len(widths) == 1 or rng.random() < 0.3:
            return [self.total(a, width) for width in widths]
        for width in widths:
            self.argument("f32", [width])
        whole = self.total(a, sum(widths, Dim.of(0)))
        if rng.random() < 0.5:
            whole = self.op("add", whole, self.argument("f32", whole.shape[-1:]))
        parts = self.several("split", whole, len(widths), axis=-1, sizes=tuple(widths))
        return parts[rng.random() < 0.2 :]

    def epilogue(self, x):
        *leading, width = x.shape
        match self.rng.choice(["none", "residual", "gate", "pairs", "heads", "row"]):
            case "residual":
                return self.op("add", self.op("relu", x), self.argument("bf16", x.shape))
            case "gate" if self.divides(width, 2):
                return self.op("mul", *self.split(x, 2, -1))
            case "pairs" if self.divides(width, 2):
                return self.op("sub", *self.split(self.reshape(x, [*leading, width / 2, 2]), 2, -1))
            case "heads" if self.divides(width, 16):
                heads = self.reshape(x, [*leading, width / 16, 16])
                return self.op("sub", heads, self.op("reduce", heads, kind="max", axes=(-1,)))
            case "row":
                return self.op("reduce", x, kind="max", axes=(-1,))
            case _:
                return x

    def sink(self, x):
        rng = self.rng
        element = rng.choice(["bf16", "f32"])
        x, draw = self.op("cast", x, to=Element[element]), rng.random()
        if draw < 0.4:
            return x
        rank = rng.choice([1, 1, 2, len(x.shape)])
        destination = self.argument(element, [self.size(), *x.shape[rank:]])
        if rng.random() < 0.2:
            destination = self.op("cast", self.op("neg", destination), to=Element[element])
        y = self.op(
            "scatter", destination, self.index(x.shape[:rank]), x, combine="add" if draw > 0.8 else None
        )
        return self.op("abs", y) if rng.random() < 0.15 else y

    def results(self):
        return [self.sink(self.epilogue(each)) for each in self.ranges()]

"""Seeded random `epi` programs, whose values stay finite and near 1 so that a wrong kernel shows."""

import random
from typing import NamedTuple

from fgc.backends.variant import Variant, frozen
from fgc.dialects.core.dims import Dim
from fgc.dialects.core.types import Element, TensorType
from fgc.dialects.epi.reduce import REDUCE_KINDS
from program_writer import Writer

FEATURES = ("pointwise", "reduce", "contract", "cut", "composite")
MAINLOOPS = (
    "fp8",
    "bytes",
    "scaled",
    "row groups",
    "scaled row groups",
    "depth groups",
    "scaled depth groups",
)

_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge")
_INPUT_TYPES = (
    "bf16",
    "bf16",
    "f32",
    "f32",
    "f16",
    "f8E4M3FN",
    "f8E5M2",
    "f8E8M0FNU",
    "i1",
    "i8",
    "ui8",
    "i32",
    "i64",
)
_OUTPUT_TYPES = ("bf16", "bf16", "f32", "f32", "f32", *_INPUT_TYPES)
_GROUPS = (2, 4, 8, 16, 32, 64, 128, 256, 16, 32, 128, 24, 48, 96, 3, 5, 7)
_BLOCKS = ((2, 2), (4, 8), (16, 16), (8, 32), (32, 32), (64, 128), (128, 128), (3, 24))
_RAGGED = (1, 2, 7, 8, 63, 64, 65, 127, 128, 129, 191, 255, 256, 257, 384, 576)
_OP_BUDGET = 15  # no move starts past this many ops


class Program(NamedTuple):
    text: str
    sizes: dict[str, int]
    fast_math: bool


def random_program(seed, features=("pointwise",), max_size=600, mainloop=None):
    """A program that mixes `features`. A size passes `max_size` only where its groups need that."""
    features = {features} if isinstance(features, str) else set(features)
    if not features or not features <= set(FEATURES):
        raise ValueError(f"features must be among {FEATURES}, not {features}")
    return _Generator(random.Random(seed), features, max_size).program(mainloop)


class _Generator(Writer):
    """Starts from a matmul, and moves `self.x` on through random steps. Its last two axes act as M and N."""

    def __init__(self, rng, features, max_size):
        super().__init__()
        self.rng, self.features, self.max_size = rng, features, max_size
        self.seen, self.results, self.bounded = [], [], False
        self.results_have_groups = False

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def program(self, mainloop):
        moves = {
            "pointwise": self.pointwise,
            "reduce": self.reduce,
            "contract": self.contract,
            "cut": self.cut,
            "composite": self.composite,
        }
        wanted = [name for name in FEATURES if name in self.features]
        self.x = self.other_product(mainloop) if mainloop else self.matmul()
        first = self.rng.sample(wanted, len(wanted))
        for name in first + [self.pick("pointwise", *wanted) for _ in range(self.rng.randint(0, 5))]:
            if len(self.lines) > _OP_BUDGET:
                break
            self.seen.append(self.x)
            self.x = moves[name]()
        if not self.results or self.x is not self.seen[-1] or self.chance(0.6):
            self.store(self.x)
        for _ in range(self.pick(0, 0, 1, 2) if len(self.lines) < 22 else 0):
            self.store(self.pick(*self.seen))
        sizes = {name: self.size(name) for name in self.size_names()}
        bounds = {"N": max(sizes["N"], self.pick(0, 1024, 2048))} if self.bounded else {}
        return Program(self.text(self.results, bounds), sizes, self.chance(0.25))

    def size(self, name):
        if name in ("B", "C"):
            return self.rng.randint(1, 3)
        if name == "G":
            return self.pick(1, 2, 3, 5) if self.results_have_groups else self.pick(1, 2, 3, 7, 32, 33, 70)
        size = min(
            self.pick(*_RAGGED) if self.chance(0.5) else self.rng.randint(1, self.max_size), self.max_size
        )
        multiple = self.multiples.get(name, self.pick(1, 8, 8) if name != "M" else 1)
        return max(size // multiple, -(-self.least.get(name, 1) // multiple)) * multiple

    # Matmuls

    def operand(self, element, leading, rows, columns, transposed):
        stored = self.argument(element, (*leading, *((columns, rows) if transposed else (rows, columns))))
        return self.op("transpose", stored) if transposed else stored

    def matmul(self):
        element = self.pick("bf16", "bf16", "bf16", "f16", "f16", "f32")
        precision = "tf32" if element == "f32" else None
        batches = [((), ())] * 7 + [(("B",), ("B",)), (("B",), ()), ((), ("B",)), (("B", "C"), ())]
        lead_a, lead_b = self.pick(*batches, (("B",), ("B",)), (("B", 1), ("C",)), ((1,), ("B",)))
        self.a = a = self.operand(element, lead_a, "M", "K", self.chance(0.25))
        transposed = self.chance(0.7)
        b = self.operand(element, lead_b, "K", "N", transposed)
        if "cut" in self.features and self.chance(0.25):
            a = self.cast(self.op(self.pick("relu", "tanh", "neg"), a), element)
        elif "cut" in self.features and self.chance(0.1):
            b = self.cast(self.op("mul", b, self.argument("f32", ("N",))), element)
        acc = self.op("matmul", a, b, precision=precision)
        if "contract" in self.features and self.chance(0.2):
            other = self.op(
                "matmul", a, self.operand(element, lead_b, "K", "N", transposed), precision=precision
            )
            self.seen.append(acc)
            return self.op("mul", self.smooth(acc), other)
        return acc

    def other_product(self, mainloop):
        """One of `MAINLOOPS`."""
        scaled, grouped = "scaled" in mainloop, "groups" in mainloop
        fp8, small = ("f8E4M3FN", "f8E4M3FN", "f8E5M2"), ("i8", "i8", "ui8")
        families = [("bf16",), ("bf16",), ("f16",), ("f32",), fp8, small] if grouped and not scaled else [fp8]
        family = small if mainloop == "bytes" else self.pick(*families)
        lead_a, lead_b = self.pick(*[((), ())] * 4, (("B",), ("B",)), (("B",), ()), ((), ("B",)))
        if grouped:
            lead_a, lead_b = (), ("G",) * ("row" in mainloop)
        self.results_have_groups = "depth" in mainloop
        self.a = a = self.operand(
            self.pick(*family), lead_a, "M", "K", self.chance(0.6 if "depth" in mainloop else 0.15)
        )
        ends = [self.argument("i32", ("G",))] if grouped else []
        attrs = {"precision": "tf32" if family == ("f32",) else None}
        attrs["fast_accum"] = (family is fp8 and not scaled and self.chance(0.4)) or None
        if scaled:
            attrs["block_a"] = self.pick((1, 128), (1, 128), (1, 128), (128, 128), (4, 256))
            attrs["block_b"] = self.pick((128, 128), (128, 128), (128, 128), (128, 1), (256, 64), (128, 24))

        def scales(leading, rows, columns, block):
            shape = (Dim.of(name).ceildiv(size) for name, size in zip((rows, columns), block, strict=True))
            return self.operand(
                self.pick("f32", "f32", "bf16", "f8E8M0FNU"), leading, *shape, self.chance(0.5)
            )

        of_a = [scales(lead_a, "M", "K", attrs["block_a"])] if scaled else []
        element, transposed = self.pick(*family), self.chance(0.4 if "depth" in mainloop else 0.85)

        def product():
            b = self.operand(element, lead_b, "K", "N", transposed)
            of_b = [scales(lead_b, "K", "N", attrs["block_b"])] if scaled else []
            name = "grouped_matmul" if grouped else "scaled_matmul" if scaled else "matmul"
            acc = self.op(name, a, b, *ends, *of_a, *of_b, **attrs)
            if family is small and self.chance(0.3):
                self.results.append(acc)
            return self.op("mul", acc, 2.0**-8) if family is small else acc

        acc = product()
        if "contract" in self.features and self.chance(0.2):
            acc = self.op("mul", self.smooth(acc), product())
        if "row" in mainloop and self.chance(0.5):
            others = ends[0] if self.chance(0.7) else self.argument("i32", ("G",))
            index = self._write("group_index", [others], {}, TensorType.of(Element.i32, ("M",)))[0]
            acc = self.op("add", acc, self.op("gather", self.argument("bf16", ("G", "N")), index))
        return acc

    # Pointwise steps

    def cast(self, value, to):
        return self.op(
            "cast", value, to=Element[to], round=self.pick("up", "down") if to == "f8E8M0FNU" else None
        )

    def store(self, value):
        to = self.pick(*_OUTPUT_TYPES)
        if "contract" in self.features and self.chance(0.15) and self.divides(value.shape[-1], 2):
            to = self.pick("f4E2M1FN", "f4E2M1FN", "i4", "ui4")
        self.results.append(value if to == "f32" else self.cast(value, to))

    def side(self, like):
        """Something that broadcasts against `like`: an earlier value, an input, an index or a number."""
        shape = like.shape
        earlier = [value for value in self.seen if value.shape == shape]
        match self.pick("earlier", "earlier", "input", "input", "input", "input", "scalar", "iota", "number"):
            case "earlier":
                return self.pick(like, *earlier)
            case "scalar":
                return self.pick(self.host_scalar, lambda element: self.argument(element, ()))(
                    self.pick("f32", "f32", "i32")
                )
            case "iota":
                return self.op("mul", self.iota(like), 2.0**-8)
            case "number":
                return self.pick(0.5, -1.25, 2, 0.1, -1, 3.0)
        *leading, rows, columns = shape
        shapes = [(columns,), (1, columns), (rows, 1), (rows, columns), shape]
        if leading:
            shapes += [(*leading, 1, 1), (*leading, 1, columns), (*leading, rows, 1)]
        element, shape = self.pick(*_INPUT_TYPES), self.pick(*shapes)
        if element in ("i8", "ui8") and self.chance(0.4) and self.divides(Dim.of(shape[-1]), 2):
            element = element.replace("8", "4")
        return self.argument(element, shape)

    def iota(self, like):
        return self.op("iota", like, axis=self.rng.randrange(-len(like.shape), len(like.shape)))

    def smooth(self, x):
        activations = "sigmoid", "silu", "softplus", "gelu", "gelu"
        name = self.pick("neg", "abs", "relu", "sin", "cos", "tanh", "erf", "erfc", *activations)
        return self.op(name, x, approximate="tanh" if name == "gelu" and self.chance(0.5) else None)

    def positive(self, x):
        return self.op("add", self.op("abs", x), 0.5)

    def binary(self, x, y):
        return self.op(self.pick("add", "add", "sub", "mul", "mul", "min", "max"), *self.pick((x, y), (y, x)))

    def condition(self, x):
        if self.chance(0.3):
            return self.op("cmp", self.iota(x), self.iota(x), pred=self.pick(*_PREDICATES))
        return self.op("cmp", x, self.pick(0.25, self.side(x)), pred=self.pick(*_PREDICATES[2:]))

    def integers(self, x):
        whole = self.cast(self.op("mul", x, 2.0), self.pick("i32", "i32", "i8", "ui8", "i64"))
        name = self.pick(
            "add", "sub", "mul", "div", "rem", "min", "max", "and", "or", "xor", "shl", "shr", "not", "neg"
        )
        if name in ("not", "neg"):
            return self.op("mul", self.op(name, whole), 0.5)
        other = self.op("and", self.iota(x), 3) if self.chance(0.5) else self.pick(1, 2, 3)
        return self.op("mul", self.op(name, whole, other), 0.25)

    def bits(self, x):
        if self.chance(0.5):
            return self.op("mul", self.op("bitcast", self.cast(x, "i8"), to=Element.ui8), 2.0**-7)
        word = self.op("bitcast", self.positive(x), to=Element.i32)
        return self.op("bitcast", self.op("shl", self.op("shr", word, 23), 23), to=Element.f32)

    def masked(self, x):
        keep = self.condition(x)
        if self.chance(0.4):
            name = self.pick("and", "or", "xor", "not")
            keep = self.op(name, keep, *(() if name == "not" else (self.condition(x),)))
        return self.op("select", keep, x, self.side(x))

    def pointwise(self):
        x = self.x
        return self.pick(
            *[lambda: self.smooth(x)] * 4,
            *[lambda: self.binary(x, self.side(x))] * 7,
            *[lambda: self.op(self.pick("recip", "sqrt", "rsqrt", "log", "log2", "log1p"), self.positive(x))]
            * 2,
            *[lambda: self.masked(x)] * 2,
            lambda: self.op(self.pick("exp", "exp2", "expm1"), self.op("min", x, 2.0)),
            lambda: self.op("add", x, self.op(self.pick("floor", "ceil", "round", "trunc"), x)),
            lambda: self.op("div", self.side(x), self.positive(x)),
            lambda: self.op("rem", x, self.pick(1.5, -2.0)),
            lambda: self.op("pow", self.positive(x), self.pick(0.5, -1.0, 1.5, 2)),
            lambda: self.op("clamp", x, -1.0, self.pick(1.5, 2)),
            lambda: self.cast(x, self.pick("bf16", "f16", "f8E4M3FN", "f8E5M2", "f32")),
            lambda: self.integers(x),
            lambda: self.bits(x),
        )()

    # Reductions

    def geometry(self, x):
        """A view of `x`, the axes to reduce, and whether they cover a whole matrix."""
        *leading, rows, columns = x.shape
        group, (height, width) = self.pick(*_GROUPS), self.pick(*_BLOCKS)
        match self.pick("n", "n", "n", "m", "block", "rows", "rows", "columns", "everything"):
            case "n" if self.divides(columns, group):
                return self.reshape(x, (*leading, rows, columns / group, group)), (-1,), False
            case "m" if self.divides(rows, group):
                return self.reshape(x, (*leading, rows / group, group, columns)), (-2,), False
            case "block" if self.divides(rows, height) and self.divides(columns, width):
                view = self.reshape(x, (*leading, rows / height, height, columns / width, width))
                return view, (-3, -1), height * width > 600
            case "columns":
                return x, (-2,), False
            case "everything":
                return x, self.pick((-2, -1), tuple(range(-len(x.shape), 0))), True
        self.bounded = self.bounded or self.chance(0.6)
        return x, (-1,), False

    def reduced(self, view, axes, kind):
        if kind in ("any", "all"):
            view = self.op("cmp", view, 1.5, pred="gt" if kind == "any" else "lt")
        elif kind == "prod":
            view = self.op("add", self.op("mul", self.op("tanh", view), 0.0625), 1.0)
        elif kind in ("sum", "mean", "max") and self.chance(0.4):
            view = self.op("abs", view) if kind == "max" else self.op("mul", view, view)
        from_start = self.chance(0.5)
        return self.op(
            "reduce", view, kind=kind, axes=tuple(axis + from_start * len(view.shape) for axis in axes)
        )

    def fed_back(self, view, total, axes, kind):
        if kind in ("any", "all"):
            return self.op("select", total, view, 0.5)
        if kind in ("argmax", "argmin"):
            return self.op(
                "select", self.op("cmp", self.op("iota", view, axis=axes[-1]), total, pred="eq"), 2.0, view
            )
        if kind == "sum" or self.chance(0.4):
            return self.op("div", view, self.op("add", self.op("abs", total), 2.0))
        return self.op("sub", view, total)

    def store_reduced(self, total, axes):
        if total.element.is_float and self.chance(0.3):
            total = self.pick(self.smooth, self.positive, lambda value: self.op("mul", value, 0.125))(total)
        if total.element.is_float and self.chance(0.3):
            total = self.cast(total, self.pick("bf16", "f16", "f8E4M3FN", "f8E8M0FNU"))
        if self.chance(0.8):
            rank = len(total.shape)
            total = self.reshape(
                total, [dim for axis, dim in enumerate(total.shape) if axis - rank not in axes]
            )
        if len(total.shape) == 2 and self.chance(0.25):
            total = self.op("to_blocked", total)
        elif len(total.shape) >= 2 and self.chance(0.25):
            total = self.op("transpose", total)
        self.results.append(total)

    def reduce(self):
        view, axes, large = self.geometry(self.x)
        changed = False
        for _ in range(self.pick(1, 1, 2)):
            kinds = [kind for kind in REDUCE_KINDS if not (large and kind == "prod")]
            kind = self.pick("sum", "mean", "max", *kinds)
            total = self.reduced(view, axes, kind)
            use = self.pick("store", "store", "store", "feed", "feed", "both", "again")
            if use in ("feed", "both"):
                view, changed = self.fed_back(view, total, axes, kind), True
            if use == "again":
                total = self.op(
                    "reduce", total, kind=self.pick("max", "min", "sum"), axes=(self.pick(-1, -2),)
                )
            if use != "feed":
                self.store_reduced(total, axes)
            if len(self.lines) > _OP_BUDGET:
                break
        return self.reshape(view, self.x.shape) if changed else self.x

    # Contractions and expansions

    def parts(self, x, count):
        """`x` split along N, interleaved, stacked or within each head."""
        *outer, columns = x.shape
        inner = self.pick(1, 1, None, None, 4, 8, 16, 32, 64)
        if inner is not None and self.divides(columns, count * inner):
            x = self.reshape(x, (*outer, columns / (count * inner), count * inner))
        elif not self.divides(columns, count):
            return None
        return self.split(x, count, -1)

    def flattened(self, value, outer):
        tail = value.shape[len(outer) :]
        return self.reshape(value, (*outer, tail[0] * (tail[1] if len(tail) > 1 else 1)))

    def joined(self, parts, outer):
        same = len({part.element for part in parts}) == 1
        parts = (
            parts
            if same
            else [part if part.element is Element.f32 else self.cast(part, "f32") for part in parts]
        )
        return self.flattened(self.op("concat", *parts, axis=-1), outer)

    def contract(self):
        x, outer = self.x, self.x.shape[:-1]
        count = self.pick(2, 2, 2, 2, 3, 4, 4, 8)
        form = self.pick("combine", "combine", "combine", "rejoin", "widen", "wide input", "gather")
        if form in ("combine", "rejoin") and (parts := self.parts(x, count)):
            if form == "rejoin":
                parts[0], parts[-1] = self.binary(parts[0], parts[-1]), self.smooth(parts[0])
                return self.joined(parts, outer)
            result = self.smooth(parts[0])
            for part in parts[1:]:
                result = (
                    self.binary(result, part)
                    if count < 4
                    else self.op(self.pick("add", "sub", "max"), result, part)
                )
            return self.flattened(result, outer)
        if form == "gather" or x.shape[-1].factored()[0] > 1:
            shape, index = self.pick(
                (("P", x.shape[-1]), outer[-1:]), (("P",), (*outer[-1:], 1)), (("P",), x.shape[-1:])
            )
            table = self.argument(self.pick("f32", "bf16"), shape)
            return self.binary(x, self.op("gather", table, self.argument(self.pick("i32", "i64"), index)))
        count = min(count, 4)
        interleaved = self.chance(0.5)
        column = self.reshape(x, (*x.shape, 1)) if interleaved else x
        if form == "widen":
            return self.joined([column, *(self.smooth(column) for _ in range(count - 1))], outer)
        wide = self.argument(self.pick("bf16", "f32"), (*outer, x.shape[-1] * count))
        parts = self.split(self.reshape(wide, (*x.shape, count)) if interleaved else wide, count, -1)
        if self.chance(0.5):
            return self.joined([self.binary(column, part) for part in parts], outer)
        return self.flattened(self.binary(self.binary(column, parts[0]), parts[-1]), outer)

    # Ops that decompose, and unequal parts

    def composite(self):
        x, axis = self.x, self.pick(-1, -1, -2)
        size, few = x.shape[axis], self.pick(1, 2, 3, 8)
        match self.pick("softmax", "topk", "random", "dim", "shift", "shifted", "parts", "head"):
            case "softmax":
                self.bounded = self.bounded or self.chance(0.5)
                return self.op("softmax", x, axis=axis)
            case "topk" if self.at_least(x.shape[-1], k := min(few, 4)):
                self.bounded = self.bounded or self.chance(0.5)
                values, positions = self.several(
                    "topk", self.cast(x, self.pick("f32", "bf16", "i32")), 2, k=k
                )
                self.results += [positions, self.op("softmax", values, axis=-1)]
                return x
            case "random":
                seed = self.pick(self.host_scalar, lambda element: self.argument(element, ()))("i64")
                kept = self.op("cmp", self.op("random", x, seed, self.pick(0, -7)), 0.25, pred="gt")
                return self.op("select", kept, x, 0.0)
            case "dim":
                return self.op("mul", x, self.op("rsqrt", self.op("dim", value=size + few)))
            case "shift":
                word = self.cast(self.op("mul", x, 2.0), "i32")
                return self.op("mul", self.op("shr", word, self.pick(28, 31, 32), logical=True), 0.125)
            case "shifted" if self.at_least(size, few + 1):
                later = self.op("slice", x, axis=axis, start=few, stop=size)
                earlier = self.op("slice", self.smooth(x), axis=axis, start=0, stop=size - few)
                self.store(self.binary(later, earlier))
                return x
            case "parts" if self.at_least(size, few + 1):
                head, rest, last = self.several("split", x, 3, axis=axis, sizes=(few, size - few - 1, 1))
                return self.op(
                    "concat", self.cast(last, "f32"), self.smooth(rest), self.smooth(head), axis=axis
                )
            case "head" if self.at_least(size, few):
                self.store(self.op("concat", x, self.op("slice", x, axis=axis, start=0, stop=few), axis=axis))
        return self.smooth(x)

    # What one kernel cannot hold

    def cut(self):
        x = self.x
        *leading, rows, columns = x.shape
        match self.pick("matmul", "matmul", "transpose", "reread", "shuffle", "rows", "input"):
            case "matmul":
                element = self.pick("bf16", "f16")
                weights = self.operand(element, (), columns, Dim.of("L"), self.chance(0.7))
                return self.op("matmul", self.cast(x, element), weights)
            case "reread":
                return self.binary(self.reshape(x, (*leading, columns, rows)), self.op("transpose", x))
            case "shuffle" if self.divides(columns, group := self.pick(2, 3, 5, 8)):
                swapped = self.op("transpose", self.reshape(x, (*leading, rows, columns / group, group)))
                return self.binary(self.reshape(swapped, x.shape), x)
            case "rows" if self.divides(rows, 2):
                return self.binary(*self.split(x, 2, -2))
            case "input":
                source = self.a if self.a.shape[:-1] == x.shape[:-1] else self.argument("bf16", (rows, "K"))
                return self.binary(
                    x, self.op("reduce", source, kind=self.pick("mean", "max", "logsumexp"), axes=(-1,))
                )
        return self.smooth(self.op("transpose", x))


_LAYERS = [
    (8192, 8192, 1024),
    (16, 4096, 4096),
    (96, 2048, 4096),
    (80, 14336, 4096),
    (300, 5376, 8192),
    (1500, 2304, 8192),
    (16384, 16384, 2048),
]


def layer_variant(seed, sizes, layouts=frozenset()):
    """Every variant serves every size, so a program may be scheduled for any of these layers."""
    layer = dict(zip("MNK", _LAYERS[seed % len(_LAYERS)], strict=True))
    return Variant(layouts, shapes=(frozen({name: layer.get(name, size) for name, size in sizes.items()}),))

"""Programs with no GEMM, which between them take every path of the row kernel, and the sizes that do so."""

from typing import NamedTuple


class RowProgram(NamedTuple):
    text: str
    sizes: list[dict[str, int]]


def _program(arguments, body, names, *sizes):
    """The ops of `body` are separated by semicolons. Each of `sizes` has a number for each of `names`."""
    ops = "\n  ".join(op.strip().replace("= ", "= epi.", 1) for op in body.split(";"))
    text = f"epi.func @f({arguments}) {{\n  {ops.replace('return', 'epi.return')}\n}}"
    return RowProgram(text, [dict(zip(names, each, strict=True)) for each in sizes])


def _statistics(axis):
    """Two reductions in one sweep, a third that needs one of them, and stores of two widths."""
    return f"""%sq = mul %x, %x; %ms = reduce %sq {{kind = "mean", axes = [{axis}]}};
        %at = reduce %x {{kind = "argmax", axes = [{axis}]}}; %safe = add %ms, 0.5; %r = rsqrt %safe;
        %unit = mul %x, %r; %z = add %unit, %g; %y = cast %z {{to = bf16}}; %q = cast %z {{to = f8E4M3FN}};
        return %y, %q, %ms, %at"""


_MATRIX = "%x: tensor<M x N x bf16>, %g: tensor<N x bf16>"

ROW_PROGRAMS = {
    "along rows": _program(
        _MATRIX,
        _statistics(1),
        "MN",
        *[(600, 1), (300, 8), (150, 100), (131, 128), (37, 264), (9, 1031), (5, 4096), (3, 8200), (3, 8203)],
        *[(2, 16384), (1, 16392), (3, 50257), (2, 70000), (3, 0), (0, 8)],
    ),
    "down columns": _program(
        _MATRIX,
        _statistics(0),
        "MN",
        *[(1, 2056), (8, 2100), (20, 101), (33, 520), (256, 136), (256, 139), (257, 136), (1000, 139)],
        *[(4500, 8), (0, 16)],
    ),
    "a whole tensor": _program(
        "%x: tensor<M x N x bf16>",
        """%sum = reduce %x {kind = "sum", axes = [0, 1]}; %at = reduce %x {kind = "argmax", axes = [0, 1]};
        return %sum, %at""",
        "MN",
        *[(3, 5), (100, 24), (100, 520), (33, 1001), (1, 40000)],
    ),
    "gathered rows, summed": _program(
        "%table: tensor<R x N x bf16>, %slot: tensor<T x 6 x i32>, %weight: tensor<T x 6 x 1 x f32>",
        """%rows = gather %table, %slot; %weighted = mul %rows, %weight;
        %sum = reduce %weighted {kind = "sum", axes = [1]}; %y = cast %sum {to = bf16}; return %y""",
        "RTN",
        *[(50, 21, 136), (50, 21, 37), (7, 300, 8), (9, 2, 4104)],
    ),
    "nibbles, widened and gathered": _program(
        """%w: tensor<R x N/2 x ui8>, %scale: tensor<R x N/12 x 1 x f32>, %row: tensor<M x i64>,
        %keep: tensor<M x N x i1>""",
        """%bytes = reshape %w : tensor<R x N/2 x 1 x ui8>; %low = and %bytes, 15; %high = shr %bytes, 4;
        %pairs = concat %low, %high {axis = 2}; %groups = reshape %pairs : tensor<R x N/12 x 12 x i32>;
        %scaled = mul %groups, %scale; %flat = reshape %scaled : tensor<R x N x f32>;
        %rows = gather %flat, %row; %kept = select %keep, %rows, 0.0; %y = cast %kept {to = f16};
        return %y""",
        "RMN",
        *[(9, 70, 48), (9, 30, 36), (5, 3, 9612), (5, 2, 19200)],
    ),
    "short blocks, narrowed": _program(
        "%x: tensor<M x N x bf16>, %u: tensor<M x N x f4E2M1FN>",
        """%s = add %x, %u; %g = reshape %s : tensor<M x N/16 x 16 x f32>; %a = abs %g;
        %top = reduce %a {kind = "max", axes = [2]}; %scale = cast %top {to = f8E8M0FNU, round = "up"};
        %d = div %g, %scale; %six = mul %d, 6.0; %y = reshape %six : tensor<M x N x f32>;
        %q = cast %y {to = f4E2M1FN}; %flat = reshape %scale : tensor<M x N/16 x f8E8M0FNU>;
        %blocked = to_blocked %flat; return %q, %blocked""",
        "MN",
        *[(37, 96), (130, 48), (1, 16)],
    ),
    "a transpose": _program(
        "%x: tensor<N x M x bf16>, %r: tensor<M x N x bf16>",
        "%t = transpose %x; %s = add %t, %r; %y = cast %s {to = bf16}; return %y",
        "MN",
        *[(136, 264), (133, 264), (136, 261), (7, 9), (2056, 8)],
    ),
    "tiny rows, and interleaved pairs": _program(
        "%x: tensor<M x 4 x f32>, %p: tensor<R x N x f16>",
        """%s = reduce %x {kind = "sum", axes = [1]}; %y = sub %x, %s;
        %g = reshape %p : tensor<R x N/2 x 2 x f16>; %a, %b = split %g {axis = 2}; %d = sub %a, %b;
        %z = reshape %d : tensor<R x N/2 x f32>; return %y, %s, %z""",
        "MRN",
        *[(1032, 37, 264), (1031, 21, 102), (3, 1, 2)],
    ),
}

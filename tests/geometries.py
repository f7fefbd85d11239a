"""Programs that each show one geometry of reduction, contraction or cut, with the launches that it takes."""

from typing import NamedTuple


class Case(NamedTuple):
    text: str
    sizes: dict[str, int]
    launches: int


def case(body, launches=1, m=131, n=200, k=40, arguments="", w="N x K", attributes="", **sizes):
    """`body` starts from %acc, the product of %x and %w. Its ops are separated by semicolons."""
    weights = "%wt = epi.transpose %w" if w.endswith("K") else "%wt = epi.reshape %w : tensor<K x N x bf16>"
    ops = "\n  ".join(op.strip().replace("= ", "= epi.", 1) for op in body.split(";"))
    text = f"""
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<{w} x bf16>{arguments}) {attributes} {{
  {weights}
  %acc = epi.matmul %x, %wt
  {ops.replace("return", "epi.return")}
}}"""
    return Case(text, {"M": m, "N": n, "K": k, **sizes}, launches)


def grouped(rows, columns, kind="sum", launches=1):
    """The groups' results, stored and fed back."""
    body = f"""
        %g = reshape %acc : tensor<M/{rows} x {rows} x N/{columns} x {columns} x f32>;
        %r = reduce %g {{kind = "{kind}", axes = [1, 3]}}; %y = sub %g, %r; return %y, %r"""
    return case(body, launches, m=rows * (260 // rows + 1), n=columns * (270 // columns + 1))


_ROW_NORM = """%sq = mul %acc, %acc; %ms = reduce %sq {kind = "mean", axes = [1]}; %rs = rsqrt %ms;
    %y = mul %acc, %rs"""
_HALVES = "%a, %b = split %acc {axis = 1}; %y = mul %a, %b"

CASES = {
    **{f"{size} columns": grouped(1, size) for size in (2, 3, 4, 8, 12, 24, 48, 96, 256)},
    **{f"{size} rows": grouped(size, 1, "max") for size in (2, 3, 8, 16, 24, 48, 96, 128, 256)},
    "128x128 blocks": grouped(128, 128, "logsumexp"),
    "24x48 blocks": grouped(24, 48, "argmax"),
    "512 columns": grouped(1, 512, "mean", launches=2),
    "512 rows": grouped(512, 1, "argmin", launches=2),
    "17 columns": grouped(1, 17, launches=2),
    "groups of groups": case(
        """%g = reshape %acc : tensor<M x N/96 x 4 x 24 x f32>; %a = reduce %g {kind = "max", axes = [3]};
        %b = reduce %a {kind = "sum", axes = [2]}; %y = sub %a, %b; return %y""",
        n=288,
    ),
    "rows and columns": case(
        """%r = reduce %acc {kind = "argmax", axes = [1]}; %c = reduce %acc {kind = "mean", axes = [0]};
        %t = transpose %c; return %r, %t""",
        3,
        m=300,
        n=555,
    ),
    "a scale for the whole tensor": case(
        '%a = abs %acc; %top = reduce %a {kind = "max", axes = [0, 1]}; %y = div %acc, %top; return %y', 2
    ),
    "bounded rows in one tile": case(f"{_ROW_NORM}; return %y", attributes="attributes {bounds = {N = 200}}"),
    "bounded rows, then their sum": case(
        f'{_ROW_NORM}; %total = reduce %rs {{kind = "sum", axes = [0]}}; return %y, %rs, %total',
        2,
        n=700,
        attributes="attributes {bounds = {N = 1024}}",
    ),
    "bounded columns": case(
        '%c = reduce %acc {kind = "max", axes = [0]}; %y = sub %acc, %c; return %y, %c',
        m=77,
        attributes="attributes {bounds = {M = 100}}",
    ),
    "unbounded rows, then a gate": case(
        f"{_ROW_NORM}; %a, %b = split %y {{axis = 1}}; %z = mul %a, %b; return %z", 2, n=2202
    ),
    "a row's scale times a vector": case(
        """%top = reduce %acc {kind = "max", axes = [1]}; %s = mul %top, %g; %y = mul %s, %acc; return %y""",
        arguments=", %g: tensor<N x f32>",
        attributes="attributes {bounds = {N = 512}}",
    ),
    "stacked halves of an odd width": case(f"{_HALVES}; return %y, %acc", n=2 * 77),
    "stacked halves of an odd width, N-major": case(f"{_HALVES}; return %y, %acc", n=2 * 77, w="K x N"),
    **{
        f"{parts} parts in runs of {run}, {w}": case(
            f"""%g = reshape %acc : tensor<M x N/{parts * run} x {parts * run} x f32>;
            {", ".join(f"%p{i}" for i in range(parts))} = split %g {{axis = 2}};
            %y = sub %p0, %p{parts - 1}; %pre = cast %acc {{to = bf16}}; return %y, %pre""",
            n=768,
            w=w,
        )
        for parts, run, w in [
            (2, 1, "N x K"),
            (2, 1, "K x N"),
            (3, 1, "N x K"),
            (4, 2, "K x N"),
            (2, 8, "N x K"),
            (2, 384, "K x N"),
            (8, 16, "N x K"),
        ]
    },
    "q, k and v, with half of each head rotated": case(
        """%q, %k, %v = split %acc {axis = 1}; %h = reshape %q : tensor<M x N/192 x 64 x f32>;
        %a, %b = split %h {axis = 2}; %nb = neg %b; %turned = concat %nb, %a {axis = 2};
        %s = mul %turned, %sin; %y = add %s, %h; return %y, %k, %v""",
        n=576,
        arguments=", %sin: tensor<M x 1 x 64 x f32>",
    ),
    "stacked halves, then interleaved pairs": case(
        f"""{_HALVES}; %g = reshape %y : tensor<M x N/4 x 2 x f32>; %c, %d = split %g {{axis = 2}};
        %z = sub %c, %d; return %z"""
    ),
    "a second matmul": case(
        "%h = cast %acc {to = bf16}; %y = matmul %h, %v; return %y",
        2,
        n=77,
        arguments=", %v: tensor<N x K x bf16>",
    ),
    "a norm of the input": case(
        '%s = mul %x, %x; %ms = reduce %s {kind = "mean", axes = [1]}; %y = mul %acc, %ms; return %y', 2
    ),
    "an odd permutation": case("%t = reshape %acc : tensor<N x M x f32>; %y = transpose %t; return %y", 2),
    "an output that needs no product": case(
        "%y = relu %r; return %acc, %y, %r", arguments=", %r: tensor<M x N x f16>"
    ),
}

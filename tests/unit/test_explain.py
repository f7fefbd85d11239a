"""`explain` names the kernels, broadcasts, reduction levels, bytes and fusion boundaries."""

import pytest
from fgc.compiler import CompileError, parse
from fgc.compiler.driver.explain import explain
from fgc.passes.to_tile import point_builder

SIZES = {"M": 1000, "N": 2000, "K": 500}
PINNED = {"tile_m": 128, "tile_n": 128, "pingpong": True, "cluster_m": 1, "stages": 3}
FED_BACK = ['%top = epi.reduce %acc {kind = "max", axes = [1]}', "%y = epi.sub %acc, %top"]


def report(ops, arguments="", attributes="", sizes=SIZES, **schedule):
    """The lines for a product on line 2, followed by `ops`, the last of which gives %y."""
    head = f"epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>{arguments}) {attributes} {{"
    module = parse("\n".join([head, "%acc = epi.matmul %x, %w", *ops, "epi.return %y", "}"]))
    return explain(module, sizes=sizes, schedule=PINNED | schedule).splitlines()


def labelled(lines, label):
    return [line[12:] for line in lines if line[:12].strip() == label]


def test_one_kernel_with_every_kind_of_broadcast():
    ops = [
        "%a = epi.mul %acc, %alpha",
        "%b = epi.add %a, %bias",
        "%c = epi.mul %b, %scale",
        "%d = epi.add %c, %residual",
        "%y = epi.cast %d {to = bf16}",
    ]
    arguments = (
        ", %alpha: f32, %bias: tensor<N x f32>, %scale: tensor<M x 1 x f32>, %residual: tensor<M x N x bf16>"
    )
    assert report(ops, arguments, cluster_n=1) == [
        "@f: 1 kernel for sm_90a (M = 1000, N = 2000, K = 500)",
        "",
        "kernel 0: GEMM over m = M, n = N, k = K",
        "  schedule  128x128 ping-pong, cluster 1x1, 3 stages",
        "  matmul    %x by %w (line 2)",
        "  input     %alpha: scalar, from the host",
        "  input     %bias: row, staged in shared memory",
        "  input     %scale: column, element by element",
        "  input     %residual: tile, by TMA",
        "  output    result 0: tile, by TMA",
        "  moves     7.0 MB read, 4.0 MB written",
        "  copy      %x: 1.0 MB more of workspace, to align it for TMA",
        "",
        "workspace: 0 B",
    ]


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ("M x N/2 x 2", [2], "sum over 1 x 2: thread (line 4)"),
        ("M x N/16 x 16", [2], "sum over 1 x 16: warp (line 4)"),
        ("M/64 x 64 x N", [1], "sum over 64 x 1: block (line 4)"),
    ],
)
def test_reduction_levels(shape, axes, expected):
    ops = [
        f"%groups = epi.reshape %acc : tensor<{shape} x f32>",
        f'%y = epi.reduce %groups {{kind = "sum", axes = {axes}}}',
    ]
    assert labelled(report(ops, sizes=SIZES | {"M": 1024}), "reduce") == [expected]


def test_a_bounded_row_stays_in_a_cluster():
    lines = report(FED_BACK, attributes="attributes {bounds = {N = 1024}}", sizes=SIZES | {"N": 1000})
    assert labelled(lines, "schedule") == ["128x128 ping-pong, cluster 1x8, 3 stages"]
    assert labelled(lines, "reduce") == ["max over 1 x N: cluster (line 3)"]
    assert lines[-1] == "workspace: 0 B"


def test_an_unbounded_row_is_cut_at_its_reduction():
    lines = report(FED_BACK)
    assert lines[0].startswith("@f: 2 kernels")
    assert labelled(lines, "boundary") == [
        "epi.reduce on line 3: a reduction of N columns has no literal size or bound; the limit is "
        "2048 columns, so each tile writes a partial result"
    ]
    assert labelled(lines, "reduce")[0] == "max over 1 x N: grid (line 3)"
    # The product takes 8 MB in f32, and 16 partial results for each row take 64 kB.
    assert labelled(lines, "moves") == ["3.0 MB read, 8.1 MB written", "8.1 MB read, 8.0 MB written"]
    assert lines[-1] == "workspace: 8.1 MB"


def test_a_second_product_is_cut_at_its_line():
    ops = ["%h = epi.cast %acc {to = bf16}", "%y = epi.matmul %h, %v"]
    lines = report(ops, ", %v: tensor<N x 100 x bf16>")
    assert labelled(lines, "matmul") == ["%x by %w (line 2)", "workspace 0 by %v (line 4)"]
    assert labelled(lines, "boundary") == ["epi.matmul on line 4: a matmul reads its operands from memory"]
    assert labelled(lines, "moves") == ["3.0 MB read, 4.0 MB written", "4.4 MB read, 400.0 kB written"]


def test_parts_and_packed_bytes():
    ops = ["%p, %q = epi.split %acc {axis = 1}", "%h = epi.mul %p, %q", "%y = epi.cast %h {to = f4E2M1FN}"]
    lines = report(ops)
    assert labelled(lines, "matmul") == ["%x by %w, 2 parts in runs of N/2 (line 2)"]
    assert labelled(lines, "moves") == ["3.0 MB read, 500.0 kB written"]


def test_copies_are_named():
    ops = ["%y = epi.neg %acc"]
    assert labelled(report(ops), "copy") == ["%x: 1.0 MB more of workspace, to align it for TMA"]
    assert not labelled(report(ops, sizes=SIZES | {"K": 512}), "copy")
    assert not labelled(report(ops, mainloop="mma_sync", pingpong=False), "copy")


def test_an_oversized_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(point_builder, "_MOST_OPS", 2)
    with pytest.raises(CompileError, match="this kernel would have more than 2 ops"):
        report(["%a = epi.exp %acc", "%b = epi.log %a", "%y = epi.sin %b"])

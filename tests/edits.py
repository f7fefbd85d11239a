"""Edits that a user's own pass could make between fgc's. None of them changes what a program computes."""

from fgc.compiler import parse, run_pipeline
from fgc.dialects import tile
from fgc.dialects.core.attributes import set_attr

FUSION = ["analyze-broadcast", "group-local-reduce", "contract-outputs", "partition-kernels"]


def without(skipped):
    """Leaves out one of the fusion passes."""

    def edit(module):
        run_pipeline(module, ["decompose", *(each for each in FUSION if each != skipped)])

    return edit


def through_shared_memory(module):
    few = "stages=2, input_stages=1, output_stages=1"  # which leaves room for the tables
    stages = few * (module.ops.first.attr("backend") == "cutedsl")
    run_pipeline(
        module, f"convert-epi-to-tile, select-schedule{{tile_m=128, tile_n=96, {stages}}}, place-reductions"
    )
    for op in module.walk():
        if isinstance(op, tile.ReduceOp) and op.attr("level") in ("thread", "warp"):
            set_attr(op, "level", "block")


def a_store_in_a_later_sweep(module):
    run_pipeline(module, "convert-epi-to-tile, assign-sweeps")
    for gemm in module.ops.first.gemms:
        first = gemm.all(tile.StoreOp)[0]
        set_attr(first, "sweep", first.attr("sweep") + 1)


def rows_at(level):
    def edit(module):
        run_pipeline(module, "convert-epi-to-tile")
        for op in module.walk():
            if isinstance(op, tile.ReduceOp) and isinstance(op.kernel, tile.RowsOp):
                set_attr(op, "level", level)

    return edit


EDITS = {
    "no local reductions": (without("group-local-reduce"), ["8 columns", "24x48 blocks"]),
    "no contraction": (without("contract-outputs"), ["stacked halves, then interleaved pairs"]),
    "shared memory": (
        through_shared_memory,
        ["2 columns", "8 columns", "96 columns", "2 rows", "16 rows", "groups of groups"],
    ),
    "a later sweep": (
        a_store_in_a_later_sweep,
        ["24 columns", "an output that needs no product", "2 parts in runs of 8, N x K"],
    ),
    "a thread to a row": (rows_at("thread"), ["rows and columns"]),
    "a warp to a row": (rows_at("warp"), ["rows and columns", "a norm of the input"]),
    "a CTA to a row": (rows_at("block"), ["17 columns"]),
}
"""Each edit, with the geometries that it is tried on."""
PAIRS = [(name, case) for name, (_, cases) in EDITS.items() for case in cases]


def edited(text, name, arch="sm_90a", backend="cutedsl"):
    run_pipeline(module := parse(text), f"set-target{{target={arch}, backend={backend}}}")
    EDITS[name][0](module)
    return module


def alternating_reductions(count):
    """Subtracts each row's mean, then each column's, and so on. Each reduction takes a kernel."""
    steps = (
        f'%r{i} = epi.reduce %y{i} {{kind = "mean", axes = [{1 - i % 2}]}}\n'
        f"%y{i + 1} = epi.sub %y{i}, %r{i}\n"
        for i in range(count)
    )
    head = "epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {\n%y0 = epi.matmul %x, %w\n"
    return f"{head}{''.join(steps)}epi.return %y{count}\n}}"

"""Times the programs that gather, scatter, sum or compute their operands, each against its own peers.

Each is `compile(text, fast_math=True)` and then a call. Weights that fit in L2 are rotated.
"""

import argparse
import functools
import importlib
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timing
import torch
from cliffs import argument, in_place
from fgc.compiler import compile, parse
from fgc.compiler.inputs import recipes
from fgc.compiler.syntax.parser import epi_function
from layers import PROGRAMS
from report import operands_table, write_results
from torch import Tensor
from torch.nn import functional
from workloads import EXAMPLES

Call = Callable[[], object]
Peer = Callable[..., Call]
"""Takes a program's arguments, prepares whatever is not to be timed, and gives the call."""
_GROUP, _MOST_COPIES, _LARGEST_DIFFERENCE = 128, 16, 0.02
_MOST_TORCH_ROWS = 128
"""PyTorch's int4 kernel is for decoding. At 512 rows it takes over ten times as long as the others."""


@dataclass(frozen=True)
class Row:
    program: str
    sizes: Mapping[str, int]
    peers: Mapping[str, Peer]
    weights: Sequence[int] = (1,)  # the arguments to rotate
    gated: bool = True  # whether the experts keep their gate
    has_equal_peers: bool = False  # whether they give the same result, which is then checked

    @property
    def text(self) -> str:
        """An int4 program gets groups of 128, as its peers have."""
        text = (EXAMPLES / f"{self.program}.mlir").read_text()
        if not self.gated:
            return text[: text.index("%pairs =")] + "%y = epi.cast %z {to = bf16}\n  epi.return %y\n}"
        return re.sub(r"(?<=K/)32|(?<= x )32(?= x)", str(_GROUP), text) if "w4a16" in self.program else text


def _bare(weight: int = 1) -> Peer:
    return lambda *args: functools.partial(functional.linear, args[0], args[weight])


def qkv(x: Tensor, w: Tensor, *others: Tensor) -> Tensor:
    """As examples/qkv.mlir, with the caches written in place."""
    q_gain, k_gain, cos, sin, slot, keys, values = others

    def rotated(heads: Tensor, gain: Tensor) -> Tensor:
        a, b = functional.rms_norm(heads.float(), heads.shape[-1:], gain.float(), 1e-6).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()

    q, k, v = functional.linear(x, w).unflatten(1, (-1, 128)).split([32, 8, 8], 1)
    keys[slot], values[slot] = rotated(k, k_gain), v
    return rotated(q, q_gain)


def _compiled_qkv(*args: Tensor) -> Call:
    return functools.partial(torch.compile(qkv, dynamic=False), *args)


def _not_gathered(x: Tensor, token: Tensor, w: Tensor, ends: Tensor) -> Call:
    return functools.partial(compile(EXAMPLES / "moe_swiglu.mlir", fast_math=True), x[token], w, ends)


def _quack_gathered(x: Tensor, token: Tensor, w: Tensor, ends: Tensor) -> Call:
    interleaved, starts = torch.stack(w.chunk(2, 1), 2).flatten(1, 2).mT, functional.pad(ends, (1, 0))
    options = {"activation": "swiglu", "store_preact": False, "cu_seqlens_m": starts, "A_idx": token}
    return functools.partial(
        importlib.import_module("quack.gemm_interface").gemm_act, x, interleaved, **options
    )


def _gated(linear: Peer) -> Peer:
    """The peers' kernels take no gate, so a compiled one follows."""
    gate = torch.compile(lambda z: functional.silu(z.chunk(2, 1)[0]) * z.chunk(2, 1)[1])
    return lambda *args: functools.partial(lambda call: gate(call()), linear(*args))


def _quack_int4(x: Tensor, w: Tensor, scale: Tensor) -> Call:
    module = importlib.import_module("quack.gemm_w4")
    prepared = module.prepare_w4_weight(w.view(torch.uint8), scale.flatten(1), "int4")
    return functools.partial(module.gemm_w4a16, x, *prepared, wformat="int4")


def _torch_int4(x: Tensor, w: Tensor, scale: Tensor) -> Call:
    """PyTorch wants the even k in the high nibble, and a zero beside each scale."""
    pairs, scales = w.view(torch.uint8), scale.flatten(1).T
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()
    return functools.partial(torch._weight_int4pack_mm, x, packed, _GROUP, with_zeros)


def _humming_int4(x: Tensor, w: Tensor, scale: Tensor) -> Call:
    """With the kernel that its heuristics choose for these rows, as it would otherwise build them all."""
    config = {"dtype": "uint4", "group_size": _GROUP}
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=len(w), shape_k=x.shape[1], weight_config=config, torch_dtype=x.dtype
    )
    layer.cuda().load_from_tensors({"weight": w.view(torch.int32), "weight_scale": scale.flatten(1)})
    layer.transform()
    chosen = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config, len(x))
    return functools.partial(layer, x, tuning_config=chosen)


def _bf16_experts(program: Path | str) -> Peer:
    def bind(x: Tensor, blocks: Tensor, scale: Tensor, bias: Tensor, ends: Tensor) -> Call:
        w = torch.randn(*bias.shape, x.shape[1], dtype=x.dtype, device=x.device)
        return functools.partial(compile(program, fast_math=True), x, w, ends)

    return bind


_GPT_OSS = {"up": (5760, EXAMPLES / "moe_swiglu.mlir"), "down": (2880, PROGRAMS["experts"])}
_INT4 = {"quack": _quack_int4, "torch": _torch_int4, "humming": _humming_int4}
_LLAMA = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
ROWS = {
    "qkv": Row("qkv", {"M": 8192, "K": 4096, "S": 8192}, {"bare": _bare()}),
    "qkv-decode": Row("qkv", {"M": 64, "K": 4096, "S": 131072}, {"compiled": _compiled_qkv}),
    "moe_gather": Row(
        "moe_gather",
        {"M": 32768, "N": 1536, "K": 2048, "G": 128, "T": 4096},
        {"no gather": _not_gathered, "quack": _quack_gathered},
        weights=[2],
    ),
    "lora": Row("lora", {"M": 8192, "N": 4096, "K": 4096, "R": 16}, {"bare": _bare()}),
    "norm_linear": Row("norm_linear", {"M": 16, "N": 6144, "K": 4096}, {"bare": _bare(2)}, weights=[2]),
    "router": Row("router", {"M": 8192, "K": 2048}, {"bare": _bare()}),
    **{
        f"int4-{name}-{m}": Row(
            "w4a16_swiglu" if name == "gate_up" else "w4a16",
            {"M": m, "N": n, "K": k},
            {
                peer: _gated(each) if name == "gate_up" else each
                for peer, each in _INT4.items()
                if peer != "torch" or m <= _MOST_TORCH_ROWS
            },
            weights=[1, 2],
            has_equal_peers=True,
        )
        for name, (n, k) in _LLAMA.items()
        for m in (1, 4, 16, 32, 64, 128, 512, 4096)
    },
    **{
        f"mxfp4-{name}-{tokens}": Row(
            "moe_mxfp4",
            {"M": 4 * tokens, "N": n, "K": 2880, "G": 32},
            {"bf16": _bf16_experts(in_bf16)},
            gated=name == "up",
        )
        for name, (n, in_bf16) in _GPT_OSS.items()
        for tokens in (1, 4, 16, 64)
    },
}


def _build(name: str) -> None:
    """Fills the disk cache."""
    compile(ROWS[name].text, fast_math=True, shapes=[ROWS[name].sizes])


def _difference(theirs: Any, ours: Tensor) -> float:
    return float((theirs.float() - ours.float()).norm() / ours.float().norm())


def measure(row: Row, skipped: Sequence[str]) -> dict[str, Any]:
    kernel, function = compile(row.text, fast_math=True), epi_function(parse(row.text), None)
    args = [argument(recipe) for recipe in recipes(function, row.sizes)]
    # A graph's calls must together read twice what L2 holds, for none to find its weights there.
    read = sum(args[i].nbytes for i in row.weights) * min(row.sizes["M"] / row.sizes.get("G", 1), 1)
    copies = min(math.ceil(2 * torch.cuda.get_device_properties(0).L2_cache_size / read), _MOST_COPIES)
    calls = [[x.clone() if i in row.weights else x for i, x in enumerate(args)] for _ in range(copies)]
    out = kernel(*args, out=in_place(function, args))
    peers = {name: peer for name, peer in row.peers.items() if name not in skipped}
    runs = {"fgc": lambda *given: functools.partial(kernel, *given, out=out), **peers}
    count = copies * -(-timing.CALLS // copies)
    bound = {
        name: [run(*each) for each in calls] for name, run in runs.items()
    }  # they own the graphs' memory
    differences = {name: _difference(bound[name][0](), out) for name in peers if row.has_equal_peers}
    if wrong := [name for name, each in differences.items() if not each < _LARGEST_DIFFERENCE]:
        raise ValueError(f"{wrong[0]}'s result differs from fgc's by {differences[wrong[0]]:.3f}")
    graphs = {name: timing.capture(each, count) for name, each in bound.items()}
    return {
        "sizes": row.sizes,
        "launches": kernel.launches,
        "microseconds": timing.microseconds(graphs, count),
    }


def rows_for(prefixes: Sequence[str]) -> list[str]:
    """A prefix does not end within a number, so int4-o-1 leaves out int4-o-16."""
    start = re.compile(rf"({'|'.join(map(re.escape, prefixes))})(?!(?<=\d)\d)")
    return [name for name in ROWS if start.match(name)]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="PREFIX",
        help="of the rows to time, such as lora or int4-down; all by default",
    )
    add("--without", action="append", default=[], metavar="PEER", help="leave out a peer, such as humming")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that build beforehand")
    add("-o", "--output", type=Path, default=Path("build/operands.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options = _options()
    if not (names := rows_for(options.rows)):
        sys.exit(f"error: no row starts so; the rows are {', '.join(ROWS)}")
    if not torch.cuda.is_available():
        sys.exit("error: this needs a CUDA GPU")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_build, names))
    done = {}
    for name in names:
        done[name] = measure(ROWS[name], options.without)
        write_results(options.output, {"rows": done})
    print(operands_table(done))


if __name__ == "__main__":
    main()

"""QuACK 0.6.5 as a peer: with its default config, with a pinned one, or under its own autotuner.

It is imported only if it is asked for.
"""

import dataclasses
import functools
import importlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from workloads import HEAD, Call, Results, Row

PROGRAMS = (
    *("plain", "bias_gelu", "residual", "wgrad", "swiglu", "moe_swiglu", "dswiglu", "dgelu_dbias"),
    *("residual_rms", "head_rmsnorm", "rope", "logsumexp", "fp8_rowwise", "fp8_fast"),
)
_FP8_TILE = {"tile_M": 128, "tile_N": 192, "cluster_M": 2, "cluster_N": 1}
FP8_CONFIGS = {
    "fp8_rowwise": _FP8_TILE | {"pingpong": False},
    "fp8_fast": _FP8_TILE | {"pingpong": True, "post_init_attrs": (("fp8_slow_accum", False),)},
}
"""QuACK's own configs all spill with fp8, since it doubles the accumulators unless it is told not to."""
_DECODING_ROWS = 64


def bind(row: Row, config: Mapping[str, object], args: Results, out: Results) -> Call:
    """Not every call of QuACK's takes a config, so its autotuner is made to answer with this one."""
    if not config:
        return _call(row, args, out, tuned=False)
    autotuner, call = importlib.import_module("quack.autotuner"), _call(row, args, out, tuned=True)
    pinned = importlib.import_module("quack.gemm_config").GemmConfig(**config)

    def answer(tuner: Any, *operands: object, **options: object) -> object:
        tuner.best_config = autotuner.AutotuneConfig(config=pinned)
        return tuner.fn(*operands, **options, config=pinned)

    def call_pinned() -> Results:
        with mock.patch.object(autotuner.Autotuner, "__call__", answer):
            return call()

    return call_pinned


def tune(row: Row, args: Results, out: Results, swaps: bool) -> dict[str, object]:
    """The config that QuACK's autotuner chooses. Without `swaps`, it swaps operands only when decoding."""
    os.environ.setdefault("QUACK_COMPILE_WORKERS", str(min(len(os.sched_getaffinity(0)), 16)))
    autotuner = importlib.import_module("quack.autotuner").Autotuner
    prune, bench, tuners = autotuner.prune_configs, autotuner._bench, []

    def is_wanted(config: Any) -> bool:
        whole_heads = row.program not in ("rope", "head_rmsnorm") or config.tile_n % HEAD == 0
        return whole_heads and (swaps or row.m <= _DECODING_ROWS or not config.swap_ab)

    def pruned(tuner: Any, options: object) -> list[Any]:
        tuners.append(tuner)
        return [each for each in prune(tuner, options) if is_wanted(each.kwargs["config"])]

    def timed(*operands: object, **options: object) -> list[float]:
        try:
            return bench(*operands, **options)
        except Exception:  # a config that does not build; if none does, the call with the winner raises
            return [math.inf] * 3

    with mock.patch.multiple(autotuner, prune_configs=pruned, _bench=timed):
        _call(row, args, out, tuned=True)()
    return dataclasses.asdict(tuners[0].best_config.kwargs["config"])


def _call(row: Row, args: Results, out: Results, tuned: bool) -> Call:
    gemms = importlib.import_module("quack.gemm_interface")
    epilogues = importlib.import_module("quack.epilogue.library")
    a, b = row.workload.operands(args)
    extras = args[2:]

    def call(function: Callable[..., object], *operands: object, **options: object) -> Callable[[], object]:
        return functools.partial(function, a, b, *operands, tuned=tuned, **options)

    def picking(run: Callable[[], object], pick: Callable[..., Results] = lambda _: out) -> Call:
        return lambda: pick(run())

    activated = {"postact_out": out[0], "store_preact": False}
    match row.program:
        case "plain":
            return picking(call(gemms.gemm, out=out[0]))
        case "bias_gelu":
            return picking(call(gemms.gemm_act, bias=extras[0], activation="gelu_tanh_approx", **activated))
        case "residual":
            return picking(call(gemms.gemm_add, extras[0], out=out[0]))
        case "wgrad":
            return picking(call(gemms.gemm_add_inplace, out[0]))
        case "swiglu":
            b = torch.stack(args[1].chunk(2), dim=1).flatten(0, 1).T
            return picking(call(gemms.gemm_act, activation="swiglu", **activated))
        case "moe_swiglu":
            b = torch.stack(args[1].chunk(2, dim=1), dim=2).flatten(1, 2).mT
            starts = torch.cat([extras[0].new_zeros(1), extras[0]])
            return picking(call(gemms.gemm_act, activation="swiglu", cu_seqlens_m=starts, **activated))
        case "dswiglu":
            return picking(
                call(gemms.gemm_dact, extras[0], activation="swiglu", dx_out=out[0], postact_out=out[1])
            )
        case "dgelu_dbias":
            run = call(epilogues.dgelu_dbias_mod, extras[0], out={"D": out[0], "postact": out[1]})
            return picking(run, lambda results: [*out[:2], results["dbias"]])
        case "residual_rms":
            run = call(
                gemms.gemm_rms, C=extras[0], norm_weight=extras[1], premult_out=out[0], out=out[1], eps=1e-6
            )
            return picking(run, lambda results: [*out[:2], results[1]])
        case "head_rmsnorm":
            weights = extras[0].repeat(1, row.n // HEAD)
            return picking(call(epilogues.qknorm_epi, out={"D": out[0]}, qk=HEAD, w=weights))
        case "rope":  # QuACK pairs adjacent columns, so each head's halves go in and come out interleaved
            b = args[1].unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2).T
            angles = torch.stack(list(extras), dim=-1).flatten(1)
            run = call(importlib.import_module("quack_epilogues").rotated, out={"D": out[0]}, angles=angles)
            return picking(run, lambda _: [out[0].unflatten(1, (-1, HEAD // 2, 2)).mT])
        case "fp8_rowwise" | "fp8_fast":
            vectors = {
                name: each.view(1, -1) for name, each in zip(("sa", "sb", "bias"), extras, strict=True)
            }
            gemm, options = importlib.import_module("quack_epilogues").rescaled.gemm, FP8_CONFIGS[row.program]
            return picking(functools.partial(gemm, *args[:2], out[0], epi_args=vectors, **options))
        case "logsumexp":
            return picking(call(epilogues.lse_epi, store_d=False), lambda results: [results["lse"]])
    raise ValueError(f"QuACK has no call for {row.program}")

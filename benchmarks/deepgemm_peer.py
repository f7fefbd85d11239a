"""DeepGEMM 2.6.1 as a peer for block-scaled fp8. It is imported only if it is asked for."""

import importlib

import torch
from workloads import Call, Results, Row

PROGRAMS = ("fp8_block", "moe_fp8", "fp8_wgrad")


def bind(row: Row, args: Results, out: Results) -> Call:
    """The suite's scales already lie as DeepGEMM wants them, so it transposes none."""
    deep_gemm, (a, b), (result,) = importlib.import_module("deep_gemm"), args[:2], out
    if row.program == "moe_fp8":
        ends, of_a, of_b = args[2:]
        experts = torch.searchsorted(ends, torch.arange(row.m, device=ends.device), right=True).int()
        run, operands = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, ((a, of_a), (b, of_b), result, experts)
        options = {}
    else:
        run, operands = deep_gemm.fp8_gemm_nt, ((a, args[2]), (b, args[3].T), result)
        options = {"c": result, "recipe": (1, 1, 128)} if row.program == "fp8_wgrad" else {}

    def call() -> Results:
        run(*operands, **options)
        return out

    return call

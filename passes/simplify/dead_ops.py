"""Erases the `epi` ops whose results nothing uses."""

from ...dialects import epi


def erase_dead_ops(function: epi.FuncOp) -> None:
    """A kernel's matmul stays, because it gives the kernel its domain."""
    matmuls = {kernel.gemm for kernel in function.kernels}
    for op in list(function.walk(reverse=True)):
        if isinstance(op, epi.EpiOp) and op not in matmuls and not any(result.uses for result in op.results):
            op.detach()
            op.erase()

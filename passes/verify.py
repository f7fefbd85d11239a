"""The verifier that runs after the parser and after each pass."""

from xdsl.dialects.builtin import ModuleOp

from ..dialects import tile
from ..dialects.core import verify as ops
from .schedule.place_reductions import check_levels


def verify(module: ModuleOp) -> None:
    """Checks each op, and then what takes knowledge of a mainloop. Raises CompileError."""
    ops.verify(module)
    for function in module.ops:
        for gemm in function.gemms if isinstance(function, tile.FuncOp) else ():
            check_levels(gemm)

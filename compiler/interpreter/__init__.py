"""Running a program on NumPy arrays. NumPy is imported on the first call, which keeps `fgc-opt` quick."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects import epi, tile
from ...dialects.core.diagnostics import error
from ..syntax.parser import entry_function, require_module


def interpret(module: ModuleOp, *args: Any, entry: str | None = None) -> Any:
    """The results of a function on NumPy and ml_dtypes arrays: one array, or a tuple of several.

    Raises TypeError or ValueError, naming the argument, if the arguments do not fit the function.
    """
    from ...dialects.reference import functions as numpy_epi
    from . import tile_functions as tile_interpreter

    require_module("interpret", module)
    function = entry_function(module, entry)
    match function:
        case epi.FuncOp():
            results = numpy_epi.run(function, args)
        case tile.FuncOp():
            results = tile_interpreter.run(function, args)
        case _:
            raise error(function, f"{function.name} cannot be interpreted")
    return results[0] if len(results) == 1 else tuple(results)

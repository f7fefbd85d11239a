"""Writing the fusion analysis's findings on the ops."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp

from ..dialects import epi
from ..dialects.attributes import set_attr
from .fusion import Fusion
from .propagation import analyse
from .rewriting import epi_functions


def analysed(module: ModuleOp, *notes: str) -> Iterator[tuple[epi.FuncOp, Fusion]]:
    """Each function, cleared of these notes, with its analysis."""
    for function in epi_functions(module):
        for op in function.walk():
            for note in notes:
                set_attr(op, note, None)
        yield function, analyse(function)

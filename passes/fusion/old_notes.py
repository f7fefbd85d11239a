"""IR from releases whose fusion passes wrote notes on the ops, and rewrote nothing."""

from ...dialects import epi
from ...dialects.core.ops import Op


def take_old_notes(function: epi.FuncOp) -> set[str]:
    """Removes the notes, and gives their names. They say which rewrites the function still stands for."""
    found: set[str] = set()
    for op in function.walk():
        if op.attributes and isinstance(op, Op):
            for name in op.attributes.keys() & op.notes.keys() - op.attrs.keys():
                del op.attributes[name]
                found.add(name)
    return found | {"group", "parts"} if "kernels" in found else found

"""The passes that a pipeline can name."""

from xdsl.passes import ModulePass

from .canonicalize import Canonicalize
from .cse import CommonSubexpressions
from .decompose import Decompose

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        Decompose,
        Canonicalize,
        CommonSubexpressions,
    )
}

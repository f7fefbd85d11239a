"""The dialects that the parser knows."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Dialect

from .core.attributes import DimAttr
from .core.index import IndexAttr
from .core.types import ScalarType, TensorType
from .epi import EPI
from .evt import EVT
from .tile import TILE

DIALECTS = (Dialect("fgc", [], [TensorType, ScalarType, DimAttr, IndexAttr]), EPI, TILE, EVT)


def context() -> Context:
    """For xDSL's own tools, such as its generic parser."""
    made = Context()
    for dialect in (Builtin, *DIALECTS):
        made.load_dialect(dialect)
    return made

"""The dialects that the parser knows."""

from .epi import EPI
from .evt import EVT
from .tile import TILE

DIALECTS = (EPI, TILE, EVT)

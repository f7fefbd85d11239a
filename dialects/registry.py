"""The dialects that the parser knows."""

from .epi import EPI
from .tile import TILE

DIALECTS = (EPI, TILE)

"""The dialects that the parser knows."""

from .epi import EPI

DIALECTS = (EPI,)

"""Every name that printed kernels use. They import this module alone, so the others may move."""

from ..prologue import CooperativeSchedule, HelpedSchedule, InputBox, InterleavedSchedule, Mode
from ..row_schedule import RowLoop, RowSchedule
from ..schedule import Schedule
from ..sm80_schedule import Sm80Schedule
from ..sm100_schedule import Sm100Schedule
from ..tile_schedule import TileSchedule
from .core import pairs, scalar
from .core.dsl import narrow, wide
from .core.formats import cast
from .core.groups import group_of
from .core.parameters import ParameterLayout
from .kernels.joined_gemms import JoinedGemms
from .kernels.rows import RowKernel
from .kernels.sm80_gemm import Sm80Gemm
from .kernels.sm90_gemm import Sm90Gemm
from .kernels.sm100_gemm import Sm100Gemm
from .kernels.strided_copy import StridedCopy
from .kernels.tiles import TileKernel
from .kernels.whole_tensors import AddLinkedRows, CopyRows, LinkRows
from .rows.indices import digit

__all__ = [
    "AddLinkedRows",
    "CooperativeSchedule",
    "CopyRows",
    "HelpedSchedule",
    "InputBox",
    "InterleavedSchedule",
    "JoinedGemms",
    "LinkRows",
    "Mode",
    "ParameterLayout",
    "RowKernel",
    "RowLoop",
    "RowSchedule",
    "Schedule",
    "Sm80Gemm",
    "Sm80Schedule",
    "Sm90Gemm",
    "Sm100Gemm",
    "Sm100Schedule",
    "StridedCopy",
    "TileKernel",
    "TileSchedule",
    "cast",
    "digit",
    "group_of",
    "narrow",
    "pairs",
    "scalar",
    "wide",
]

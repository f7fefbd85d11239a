"""The passes that a pipeline can name."""

from xdsl.passes import ModulePass

from .analyze_broadcast import AnalyzeBroadcast
from .canonicalize import Canonicalize
from .contract_outputs import ContractOutputs
from .convert_epi_to_tile import ConvertEpiToTile
from .convert_tile_to_evt import ConvertTileToEvt
from .cse import CommonSubexpressions
from .decompose import Decompose
from .emit_cutedsl import EmitCuteDSL
from .emit_evt import EmitEvt
from .group_local_reduce import GroupLocalReduce
from .partition_kernels import PartitionKernels
from .place_reductions import PlaceReductions
from .select_schedule import SelectSchedule

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        Decompose,
        Canonicalize,
        CommonSubexpressions,
        AnalyzeBroadcast,
        GroupLocalReduce,
        ContractOutputs,
        PartitionKernels,
        ConvertEpiToTile,
        SelectSchedule,
        PlaceReductions,
        EmitCuteDSL,
        ConvertTileToEvt,
        EmitEvt,
    )
}

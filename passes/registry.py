"""The passes that a pipeline can name."""

from xdsl.passes import ModulePass

from .emit.cutedsl.emit_cutedsl import EmitCuteDSL
from .emit.evt.convert_tile_to_evt import ConvertTileToEvt
from .emit.evt.emit_evt import EmitEvt
from .fusion.analyze_broadcast import AnalyzeBroadcast
from .fusion.contract_outputs import ContractOutputs
from .fusion.fuse_operands import FuseOperands
from .fusion.fuse_prologues import FusePrologues
from .fusion.group_local_reduce import GroupLocalReduce
from .fusion.hoist_slices import HoistSlices
from .fusion.move_row_scales import MoveRowScales
from .fusion.partition_kernels import PartitionKernels
from .fusion.sum_matmuls import SumMatmuls
from .schedule.assign_sweeps import AssignSweeps
from .schedule.join_gemms import JoinGemms
from .schedule.place_reductions import PlaceReductions
from .schedule.select_schedule import SelectSchedule
from .set_target import SetTarget
from .simplify.canonicalize import Canonicalize
from .simplify.cse import CommonSubexpressions
from .simplify.decompose import Decompose
from .to_tile.convert_epi_to_tile import ConvertEpiToTile

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        SetTarget,
        Decompose,
        Canonicalize,
        CommonSubexpressions,
        MoveRowScales,
        HoistSlices,
        FusePrologues,
        SumMatmuls,
        FuseOperands,
        AnalyzeBroadcast,
        GroupLocalReduce,
        ContractOutputs,
        PartitionKernels,
        ConvertEpiToTile,
        JoinGemms,
        AssignSweeps,
        SelectSchedule,
        PlaceReductions,
        EmitCuteDSL,
        ConvertTileToEvt,
        EmitEvt,
    )
}

"""The `tile` dialect: kernels, and what one point of each one's domain loads, computes and stores.

Values inside a kernel are scalars, and `epi`'s pointwise ops compute on them.
"""

from xdsl.ir import Dialect

from .attributes import LaunchAttr, MajorsAttr, ScheduleAttr, ViewAttr
from .base import AXES, KernelOp, PointOp
from .function import FuncOp, LaunchOp, ReturnOp
from .kernels import GemmOp, RowsOp
from .matmul import AddendOp, MatmulOp
from .operands import TermOp
from .points import (
    LEVELS,
    LEVELS_IN_A_CTA,
    AccessOp,
    BufferOp,
    GroupOp,
    IndexedOp,
    IndexOp,
    LoadOp,
    PickOp,
    ReduceOp,
    SizeOp,
    StoreOp,
)
from .prologue import PrologueOp, YieldOp
from .scales import MICROSCALED, blocked_axis, is_microscaled, scaling_objection
from .sweeps import Sweeps
from .whole_tensors import CopyOp, ScatterAddOp, WholeTensorOp

__all__ = [
    "AXES",
    "LEVELS",
    "LEVELS_IN_A_CTA",
    "MICROSCALED",
    "TILE",
    "AccessOp",
    "AddendOp",
    "BufferOp",
    "CopyOp",
    "FuncOp",
    "GemmOp",
    "GroupOp",
    "IndexOp",
    "IndexedOp",
    "KernelOp",
    "LaunchAttr",
    "LaunchOp",
    "LoadOp",
    "MajorsAttr",
    "MatmulOp",
    "PickOp",
    "PointOp",
    "PrologueOp",
    "ReduceOp",
    "ReturnOp",
    "RowsOp",
    "ScatterAddOp",
    "ScheduleAttr",
    "SizeOp",
    "StoreOp",
    "Sweeps",
    "TermOp",
    "ViewAttr",
    "WholeTensorOp",
    "YieldOp",
    "blocked_axis",
    "is_microscaled",
    "scaling_objection",
]

TILE = Dialect(
    "tile",
    [
        *(FuncOp, ReturnOp, BufferOp, GemmOp, RowsOp, CopyOp, ScatterAddOp, LaunchOp),
        *(MatmulOp, AddendOp, LoadOp, StoreOp, IndexOp, SizeOp, GroupOp, PickOp, ReduceOp),
        *(PrologueOp, YieldOp),
    ],
    [ScheduleAttr, MajorsAttr, LaunchAttr, ViewAttr],
)

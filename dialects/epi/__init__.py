"""The `epi` dialect: plain maths on whole tensors with symbolic sizes."""

from xdsl.ir import Dialect

from .base import EpiOp
from .composite import CompositeOp, RandomOp, SoftmaxOp, TopKOp
from .function import FuncOp, ReturnOp
from .gemm import GemmOp, JoinColumnsOp
from .kernels import KernelOp, YieldOp, gemm_domain
from .matmul import (
    GroupedMatmulOp,
    GroupIndexOp,
    Matmul,
    MatmulLikeOp,
    MatmulOp,
    ScaledMatmulOp,
    SpreadScalesOp,
)
from .pointwise import POINTWISE, ConstantOp, PointwiseOp
from .prologue import PrologueOp
from .reduce import CombineOp, LocalReduceOp, PartialReduceOp, ReduceOp, ReductionOp, TileReductionOp
from .scatter import ScatterOp
from .shape import (
    BroadcastOp,
    ConcatOp,
    DimOp,
    GatherOp,
    IotaOp,
    ReshapeOp,
    SliceOp,
    SplitOp,
    ToBlockedOp,
    TransposeOp,
)

__all__ = [
    "EPI",
    "POINTWISE",
    "BroadcastOp",
    "CombineOp",
    "CompositeOp",
    "ConcatOp",
    "ConstantOp",
    "DimOp",
    "EpiOp",
    "FuncOp",
    "GatherOp",
    "GemmOp",
    "GroupIndexOp",
    "GroupedMatmulOp",
    "IotaOp",
    "JoinColumnsOp",
    "KernelOp",
    "LocalReduceOp",
    "Matmul",
    "MatmulLikeOp",
    "MatmulOp",
    "PartialReduceOp",
    "PointwiseOp",
    "PrologueOp",
    "RandomOp",
    "ReduceOp",
    "ReductionOp",
    "ReshapeOp",
    "ReturnOp",
    "ScaledMatmulOp",
    "ScatterOp",
    "SliceOp",
    "SoftmaxOp",
    "SplitOp",
    "SpreadScalesOp",
    "TileReductionOp",
    "ToBlockedOp",
    "TopKOp",
    "TransposeOp",
    "YieldOp",
    "gemm_domain",
]

EPI = Dialect(
    "epi",
    [
        *(FuncOp, ReturnOp, ConstantOp, *POINTWISE.values()),
        *(MatmulOp, ScaledMatmulOp, GroupedMatmulOp, GroupIndexOp),
        *(TransposeOp, ReshapeOp, SplitOp, ConcatOp, IotaOp, GatherOp, ToBlockedOp, ReduceOp),
        *(SliceOp, ScatterOp, DimOp, SoftmaxOp, TopKOp, RandomOp, PrologueOp, SpreadScalesOp),
        *(BroadcastOp, LocalReduceOp, GemmOp, JoinColumnsOp, PartialReduceOp, CombineOp, KernelOp, YieldOp),
    ],
)

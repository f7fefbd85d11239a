"""The `epi` dialect: plain maths on whole tensors with symbolic sizes."""

from xdsl.ir import Dialect

from .base import EpiOp
from .function import FuncOp, ReturnOp
from .gemm import GemmOp, JoinColumnsOp
from .kernels import KernelOp, YieldOp, gemm_domain
from .matmul import GroupedMatmulOp, GroupIndexOp, Matmul, MatmulLikeOp, MatmulOp, ScaledMatmulOp
from .pointwise import POINTWISE, ConstantOp, PointwiseOp
from .reduce import CombineOp, LocalReduceOp, PartialReduceOp, ReduceOp, ReductionOp, TileReductionOp
from .shape import BroadcastOp, ConcatOp, GatherOp, IotaOp, ReshapeOp, SplitOp, ToBlockedOp, TransposeOp

__all__ = [
    "EPI",
    "POINTWISE",
    "BroadcastOp",
    "CombineOp",
    "ConcatOp",
    "ConstantOp",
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
    "ReduceOp",
    "ReductionOp",
    "ReshapeOp",
    "ReturnOp",
    "ScaledMatmulOp",
    "SplitOp",
    "TileReductionOp",
    "ToBlockedOp",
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
        *(BroadcastOp, LocalReduceOp, GemmOp, JoinColumnsOp, PartialReduceOp, CombineOp, KernelOp, YieldOp),
    ],
)

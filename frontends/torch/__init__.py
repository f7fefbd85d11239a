"""PyTorch to `epi`: `to_epi`, `flex_gemm`, `linear_cross_entropy`, experts, fp8, and the Dynamo backend."""

from . import (  # noqa: F401 (they fill RULES)
    aten_indexing,
    aten_matmuls,
    aten_pointwise,
    aten_reductions,
    aten_scatters,
    aten_shapes,
)
from .dynamo import backend
from .experts import register_experts
from .flex import flex_gemm
from .fp8 import Fp8Conversion, convert_to_fp8
from .loss import linear_cross_entropy
from .reporting import Decision, Report, report
from .tracing import to_epi

__all__ = [
    "Decision",
    "Fp8Conversion",
    "Report",
    "backend",
    "convert_to_fp8",
    "flex_gemm",
    "linear_cross_entropy",
    "register_experts",
    "report",
    "to_epi",
]

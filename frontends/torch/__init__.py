"""PyTorch to `epi`: `to_epi`, `flex_gemm`, `linear_cross_entropy`, and the `torch.compile` backend."""

from . import (  # noqa: F401 (they fill RULES)
    aten_indexing,
    aten_matmuls,
    aten_pointwise,
    aten_reductions,
    aten_scatters,
    aten_shapes,
)
from .dynamo import backend
from .flex import flex_gemm
from .loss import linear_cross_entropy
from .reporting import Decision, Report, report
from .tracing import to_epi

__all__ = ["Decision", "Report", "backend", "flex_gemm", "linear_cross_entropy", "report", "to_epi"]

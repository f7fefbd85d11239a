"""PyTorch to `epi`: `to_epi`, `flex_gemm`, and the `torch.compile` backend."""

from . import aten_pointwise, aten_products, aten_reductions, aten_shapes  # noqa: F401 (they fill RULES)
from .dynamo import backend
from .flex import flex_gemm
from .reporting import Decision, Report, report
from .tracing import to_epi

__all__ = ["Decision", "Report", "backend", "flex_gemm", "report", "to_epi"]

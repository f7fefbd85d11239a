"""Pieces of C++ that the EVT backend prints for every generation of GPU."""

import textwrap
from collections.abc import Iterable

from ....dialects.core.dims import Dim
from ....dialects.core.types import Element
from ..index_text import IndexText

CUTLASS_TYPES = {
    Element.bf16: "cutlass::bfloat16_t",
    Element.f16: "cutlass::half_t",
    Element.f32: "float",
    Element.f8E4M3FN: "cutlass::float_e4m3_t",
    Element.f8E5M2: "cutlass::float_e5m2_t",
    Element.f4E2M1FN: "cutlass::float_e2m1_t",
    Element.i8: "int8_t",
    Element.ui8: "uint8_t",
}


def using(name: str, template: str, arguments: Iterable[object]) -> str:
    listed = ", ".join(str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return textwrap.fill(f"using {name} = {template}<{listed}>;", 110, subsequent_indent="    ")


def extent_member(text: IndexText) -> list[str]:
    """The lines of the function by which a GEMM's `Arguments` give its extents."""
    extents = (f"uint32_t({text.dim(text.kernel.domain.get(name, Dim.of(1)))})" for name in "bmnk")
    return [
        "static __host__ __device__ Point extent(Arguments const& a) {",
        f"  return {{{', '.join(extents)}}};",
        "}",
    ]

"""The epilogues that QuACK's library lacks, written for its front end. Importing this imports QuACK."""

from typing import Any

from quack.epilogue.frontend import gemm_epilogue
from quack.epilogue.math import pack, unpack
from quack.epilogue.ops import ColVecLoad, RowVecLoad
from quack.epilogue.rotary import rotary_cos_sin_load


@gemm_epilogue(ops={"sa": ColVecLoad("sa"), "sb": RowVecLoad("sb"), "bias": RowVecLoad("bias")})
def rescaled(acc: Any, sa: Any, sb: Any, bias: Any) -> dict[str, Any]:
    return {"D": acc * sa * sb + bias}


@gemm_epilogue(ops={"angles": rotary_cos_sin_load("angles")}, mode="acc_pair")
def rotated(acc: Any, angles: Any) -> dict[str, Any]:
    (a, b), (cos, sin) = unpack(acc), unpack(angles)
    return {"D": pack(a * cos - b * sin, b * cos + a * sin)}

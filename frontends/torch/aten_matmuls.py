"""The rules for ATen's matmuls."""

import math
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects import epi, tile
from ...dialects.core.dims import Dim
from ...dialects.core.types import Element, TensorType
from ...dialects.epi.shape import blocked_size
from .call import PACKED, Call, Kind, kind_of, rule
from .conversions import DTYPES, element_for, rounded, saturated
from .graphs import Unsupported, arguments, examples, name_of, val
from .writer import ONE, element_of, shape_of

_BLOCK = 128
_TENSOR_WISE, _ROW_WISE, _NVFP4, _MX, _ROW_BLOCKS, _SQUARE_BLOCKS = range(6)
"""The values of `torch.nn.functional.ScalingType`."""
_DEPTHS = {DTYPES[scale]: depth for (_, scale), depth in tile.MICROSCALED.items()}
"""How many terms share a scale of each type."""


def operands(matmul: Node) -> tuple[Node, Node]:
    """A matmul's two matrices."""
    given = list(arguments(matmul).values())
    a, b = given[1:3] if name_of(matmul) in ("addmm", "baddbmm") else given[:2]
    return a, b


def is_fp8_matmul(node: Node) -> bool:
    fp8 = torch.float8_e4m3fn, torch.float8_e5m2
    return kind_of(node) is Kind.MATMUL and all(val(each).dtype in fp8 for each in operands(node))


def scaled_fp8_matmul(node: Node) -> Node | None:
    """The fp8 matmul whose result a node multiplies, if it does."""
    return next(filter(is_fp8_matmul, node.all_input_nodes), None) if name_of(node) == "mul" else None


def _packed(c: Call, node: Node, k_axis: int) -> SSAValue:
    if shape_of(value := c.value(node))[k_axis] != c.shape(node)[k_axis] * 2:
        raise Unsupported(f"an operand of {PACKED} needs K as its contiguous axis")
    return value


def _matrices(c: Call) -> list[SSAValue]:
    """Leading axes need not be broadcast, and a value that was kept wide is rounded."""
    matrices, (a, b) = [], operands(c.node)
    c.sizes.equate(val(b).shape[-2], c.shape(a)[-1])
    c.sizes.equate(val(a).shape[-1], c.shape(b)[-2])
    for node in (a, b):
        if val(node).dtype == PACKED:
            matrices.append(_packed(c, node, -1 if node is a else -2))
            continue
        shape = c.shape(node)
        value = c.w.ranked(c.value(node), len(shape))
        value = c.w.broadcast(value, shape if "grouped" in c.name else (*shape_of(value)[:-2], *shape[-2:]))
        matrices.append(rounded(c.w, value, element_for(val(node).dtype)))
    return matrices


def _precision(a: SSAValue) -> str | None:
    if element_of(a) is not Element.f32:
        return None
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise Unsupported(
            "fgc multiplies float32 only as TF32, which torch.set_float32_matmul_precision('high') allows"
        )
    return "tf32"


def _with_bias(c: Call, value: SSAValue) -> SSAValue:
    """A result in fp8 saturates, as cuBLAS's does."""
    value = value if c["bias"] is None else c.w("add", value, c.value(c["bias"]))
    return saturated(c.w, value, c.element) if c.element.bits == 8 else value


@rule(Kind.MATMUL, "mm bmm addmm baddbmm _int_mm")
def _plain(c: Call) -> SSAValue:
    w, (a, b) = c.w, _matrices(c)
    value = w.op(epi.MatmulOp, a, b, precision=_precision(a))
    if c["alpha"] not in (None, 1):
        value = w("mul", value, c.promoted(c["alpha"]))
    if c["beta"] in (None, 0):
        return value
    added = c.value(c.args[0]) if c["beta"] == 1 else w("mul", c.value(c.args[0]), c.promoted(c["beta"]))
    if isinstance(c["beta"], Node):
        added = w("select", w("cmp", c.value(c["beta"]), 0, pred="eq"), 0.0, added)
    return w("add", value, added)


def _recipes(c: Call) -> tuple[int, int]:
    """How each operand is scaled. The first interface leaves that to the scales' shapes."""
    if c["recipe_a"] is not None:
        recipes = (*c["recipe_a"], *c["recipe_b"])
        known = {_TENSOR_WISE, _ROW_WISE, _ROW_BLOCKS, _SQUARE_BLOCKS}
        if len(recipes) != 2 or not known >= set(recipes) or any([*c["swizzle_a"], *c["swizzle_b"]]):
            raise Unsupported("fgc takes float32 scales, unswizzled, for tensors, rows, 1x128 or 128x128")
        return recipes[0], recipes[1]
    scale_a, scale_b = val(c["scale_a"]), val(c["scale_b"])
    if {scale_a.dtype, scale_b.dtype} != {torch.float32}:
        raise Unsupported("fgc takes float32 scales, or those of MX or NVFP4")
    if {*examples(scale_a.shape), *examples(scale_b.shape)} <= {1}:
        return _TENSOR_WISE, _TENSOR_WISE
    rows, columns = examples(val(c.node).shape)
    if examples([*scale_a.shape, *scale_b.shape]) == [rows, 1, 1, columns]:
        return _ROW_WISE, _ROW_WISE
    per_line = examples([scale_a.shape[0], scale_b.shape[1]])
    a, b = (
        _ROW_BLOCKS if own == size else _SQUARE_BLOCKS
        for own, size in zip(per_line, (rows, columns), strict=True)
    )
    return a, b


def _scales(c: Call) -> list[Node]:
    return [each[0] if isinstance(each, list | tuple) else each for each in (c["scale_a"], c["scale_b"])]


def _block_scale(
    c: Call, matrix: SSAValue, scale: Node, block: tuple[int, int], transposed: bool
) -> SSAValue:
    wanted = [size.ceildiv(n) for size, n in zip(shape_of(matrix), block, strict=True)]
    wanted = TensorType.of(Element.f32, wanted).simplified(c.w.facts).shape
    for size, dim in zip(val(scale).shape[:: -1 if transposed else 1], wanted, strict=True):
        c.sizes.equate(size, dim)
    value = c.w.permute(c.whole(scale), [1, 0]) if transposed else c.whole(scale)
    if shape_of(value) != wanted:
        raise Unsupported(
            "fgc takes a scale for each block and no padding, so 128x128 blocks need K % 512 == 0"
        )
    return value


def _blocked_scale(c: Call, scale: Node, lines: int | torch.SymInt, k: Dim, depth: int) -> SSAValue:
    """PyTorch takes the blocked form in any shape. A matrix's first axis grows with the operand's lines."""
    bands, band = c.sizes.dim(lines).ceildiv(_BLOCK), blocked_size(ONE, k.ceildiv(depth))
    axes = [size for size in val(scale).shape if examples([size]) != [1]]
    if len(axes) == 1:
        c.sizes.equate(axes[0], bands * band)
    elif len(axes) == 2:
        first, count = examples([axes[0], lines])
        rows, rest = divmod(first, math.ceil(count / _BLOCK) or 1)
        if rows and not rest and not 512 % rows:
            c.sizes.equate(axes[0], bands * rows)
            c.sizes.equate(axes[1], band / rows)
    return c.w.reshape(c.whole(scale), [bands * band])


def _microscaled(c: Call, a: SSAValue, b: SSAValue, depth: int) -> SSAValue:
    """MXFP8, MXFP4 or NVFP4. The second interface may also give each operand a scale for the whole tensor."""
    whole = []
    if c["recipe_a"] is not None:
        for side in "ab":
            first, *others = c[f"recipe_{side}"]
            if first not in (_NVFP4, _MX) or any(others) or list(c[f"swizzle_{side}"])[:1] != [1]:
                raise Unsupported("fgc takes the scales of MX and NVFP4 with SWIZZLE_32_4_4")
            whole += c[f"scale_{side}"][1:]
    k, pairs = shape_of(a)[-1], zip(_scales(c), val(c.node).shape, strict=True)
    tables = [_blocked_scale(c, scale, lines, k, depth) for scale, lines in pairs]
    form = {"block_a": (1, depth), "block_b": (depth, 1), "scale_layout": "blocked"}
    value = c.w.op(epi.ScaledMatmulOp, a, b, *tables, **form)
    for scale in whole:
        value = c.w("mul", value, c.w.reshape(c.whole(scale), [ONE, ONE]))
    return value


@rule(Kind.MATMUL, "_scaled_mm _scaled_mm_v2")
def _scaled(c: Call) -> SSAValue:
    w, (a, b), scales = c.w, _matrices(c), _scales(c)
    if c["scale_result"] is not None:
        raise Unsupported("fgc does not take scale_result; multiply in the epilogue")
    if list(c["contraction_dim"] or ()) not in ([], [1, 0], [-1, -2]):
        raise Unsupported("fgc contracts the first operand's columns with the second's rows")
    if depth := _DEPTHS.get(val(scales[0]).dtype):
        return _with_bias(c, _microscaled(c, a, b, depth))
    recipes = _recipes(c)
    if {_ROW_BLOCKS, _SQUARE_BLOCKS}.isdisjoint(recipes):
        value = w.op(epi.MatmulOp, a, b, fast_accum=c["use_fast_accum"] or None)
        for scale, recipe, axis in zip(scales, recipes, (0, 1), strict=True):
            along = [size if i == axis and recipe == _ROW_WISE else ONE for i, size in enumerate(c.shape())]
            value = w("mul", value, w.reshape(c.whole(scale), along))
        return _with_bias(c, value)
    rows, columns = (_BLOCK if recipe == _SQUARE_BLOCKS else 1 for recipe in recipes)
    blocks = (rows, _BLOCK), (_BLOCK, columns)
    # The second interface keeps A's squares and B's single columns with their axes exchanged.
    flips = (c["recipe_a"] is not None and each for each in (rows > 1, columns == 1))
    tables = [_block_scale(c, *each) for each in zip((a, b), scales, blocks, flips, strict=True)]
    return _with_bias(c, w.op(epi.ScaledMatmulOp, a, b, *tables, block_a=blocks[0], block_b=blocks[1]))


@rule(Kind.MATMUL, "block_scaled_mm")
def _block_scaled(c: Call) -> SSAValue:
    """fgc's own operator, of fp8_matmul.py."""
    matrices, blocks = _matrices(c), ((1, _BLOCK), (_BLOCK, c["columns"]))
    tables = [_block_scale(c, *each, False) for each in zip(matrices, _scales(c), blocks, strict=True)]
    return c.w.op(epi.ScaledMatmulOp, *matrices, *tables, block_a=blocks[0], block_b=blocks[1])


@rule(Kind.MATMUL, "_grouped_mm _scaled_grouped_mm")
def _grouped(c: Call) -> SSAValue:
    w, (a, b) = c.w, _matrices(c)
    ranks = len(shape_of(a)), len(shape_of(b))
    if ranks == (3, 2) or c["bias"] is not None or c["scale_result"] is not None:
        raise Unsupported("fgc groups along the rows or K, and takes no bias or scale_result")
    options: dict[str, Any] = {"precision": _precision(a), "fast_accum": c["use_fast_accum"] or None}
    if ranks == (2, 3):
        c.sizes.equate(val(c["offs"]).shape[0], shape_of(b)[0])
    ends = [] if ranks == (3, 3) else [w.cast(c.whole(c["offs"]), Element.i32)]
    value = w.op(epi.GroupedMatmulOp if ends else epi.MatmulOp, a, b, *ends, **options)
    if c["scale_a"] is None:
        return value
    if {val(each).dtype for each in _scales(c)} != {torch.float32}:
        raise Unsupported("fgc's grouped matmuls take a float32 scale for each row and each column")
    *groups, rows, columns = c.shape()
    scale_a, scale_b = map(c.whole, _scales(c))
    if ranks == (2, 3):
        group = w.op(epi.GroupIndexOp, *ends, type=TensorType.of(Element.i32, [rows]))
        scale_b = w.op(epi.GatherOp, scale_b, group)
        # A row in no group is zero, whatever its scale holds.
        is_in_group = w("cmp", w.ramp([rows], 0), w.op(epi.GatherOp, *ends, group), pred="lt")
        scale_a = w("select", is_in_group, w.reshape(scale_a, [rows]), 0.0)
    else:
        scale_b = w.reshape(scale_b, [*groups, ONE, columns])
    return w("mul", w("mul", value, w.reshape(scale_a, [*groups, rows, ONE])), scale_b)

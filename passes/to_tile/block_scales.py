"""Gives each fp4 or microscaled matmul its scales in the blocked form that Blackwell's tensor cores read."""

from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.core import factors
from ...dialects.core.attributes import get_attrs
from ...dialects.core.dims import Dim
from ...dialects.core.factors import ONE, Factor, Index
from ...dialects.core.index import IndexAttr
from ...dialects.core.types import Element, TensorType, type_of
from ..schedule.sm100.views import is_blocked
from .point_builder import PointBuilder

_TILE = tuple(map(Dim.of, (32, 4, 4)))
_UNIT_DEPTH = 32
"""Unscaled fp4 runs as MXFP4, with scales of 1."""


def block_scales(gemm: tile.GemmOp) -> None:
    for op in gemm.all(tile.MatmulOp):
        if op.widens and not op.ends:
            _replace(op)


def _replace(op: tile.MatmulOp) -> None:
    gemm, attrs = op.kernel, get_attrs(op)
    depth = op.attr("block_a")[1] if op.scales else _UNIT_DEPTH
    attrs |= {"block_a": (1, depth), "block_b": (depth, 1)}
    along = Factor.of("sk", gemm.facts.simplify(gemm.domain["k"].ceildiv(depth)))
    scales = []
    for side, across in enumerate((Factor.of("sm", gemm.domain["m"]), Factor.of("sj", gemm.domain["n"]))):
        if op.scales and is_blocked(op, side):
            scales.append(op.scales[side])
            continue
        batched = op.scales and "b" in factors.sources(op.scale_index(side)[0])
        batch = Factor.of("b", gemm.domain["b"] if batched else ONE)
        scales.append(_blocked(op, side, batch, across, along))
        index = factors.axis(batch), tile.blocked_axis(across, along, gemm.facts)
        attrs[f"scale_{'ab'[side]}"] = IndexAttr.of(index, op.outer)
    built = tile.MatmulOp.build([*op.operands[:2], *scales], attrs, location=op.location, facts=gemm.facts)
    built.result.name_hint = op.result.name_hint
    gemm.body.insert_op_before(built, op)
    op.result.replace_all_uses_with(built.result)
    gemm.body.erase_op(op)


def _blocked(op: tile.MatmulOp, side: int, batch: Factor, across: Factor, along: Factor) -> SSAValue:
    """A temporary, and a kernel that fills it. Each row of the kernel is a band of 128 rows of scales."""
    gemm, facts = op.kernel, op.kernel.facts
    bands, blocks = facts.simplify(across.size.ceildiv(128)), facts.simplify(along.size.ceildiv(4))
    domain = {"m": batch.size * bands, "n": blocks * 512}
    element = type_of(op.scales[side]).element if op.scales else Element.f8E8M0FNU
    held = TensorType.of(element, (batch.size, bands * domain["n"]))
    buffer = tile.BufferOp.build([], {}, [held], location=op.location, facts=facts)
    buffer.result.name_hint = "blocked"
    name = f"{gemm.sym_name}_scales_{'ab'[side]}"
    reason = "the tensor cores read scales in the blocked form"
    rows = tile.RowsOp.build(name, attrs={"domain": domain, "boundary": reason}, location=op.location)
    assert gemm.parent is not None
    gemm.parent.insert_ops_before([buffer, rows], gemm)

    b = PointBuilder(rows, domain, facts)
    matrix, band = factors.row_major("m", (batch.size, bands))
    block, line, quarter, last = factors.row_major("n", (blocks, *_TILE))
    if op.scales:
        places = {across.source: (band + quarter + line, across), along.source: (block + last, along)}
        positions = {name: b.position(axis) for name, (axis, _) in places.items()}
        within = [b("cmp", positions[n], b.size(whole.size), pred="lt") for n, (_, whole) in places.items()]
        for name, (_, whole) in places.items():
            b.computed(positions[name], [whole.size])

        def moved(factor: Factor) -> Factor:
            if factor.source == "b":
                return Factor("m", factor.step * bands, factor.size)
            return Factor(positions.get(factor.source, factor.source), factor.step, factor.size)

        index: Index = tuple(tuple(map(moved, axis)) for axis in op.scale_index(side)[0])
        value = b.op(tile.PickOp, [b("and", *within), b.load(op.scales[side], index)]).result
    else:
        value = b("cast", 1.0, to=element, round="up")
    b.store(buffer.result, (matrix, band + factors.axis(Factor.of("n", domain["n"]))), [value])
    return buffer.result

"""Random arguments that suit the part each one plays in a program."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..dialects import epi
from ..dialects.core.dims import Dim, bindings
from ..dialects.core.types import Element, ScalarType, integer_range, type_of
from ..dialects.reference.arguments import check_facts, shape_of
from ..dialects.reference.types import DTYPES, Array, cast
from ..passes.operands import sources_of
from .syntax.parser import epi_function

_PASSES_ROLE_ON = ("transpose", "reshape", "split", "slice", "concat", "to_blocked", "cast", "broadcast")


@dataclass(frozen=True)
class _Role:
    """`extent` is K for weights, the total for group ends, and the limit for an index.

    A "distinct index" repeats no value, so that a scatter has one right result. "bits" are packed weights.
    """

    kind: Literal["plain", "weights", "scale", "ends", "index", "distinct index", "bits"] = "plain"
    extent: Dim | int = 1


@dataclass(frozen=True)
class Recipe:
    """How to draw one argument. `kind` and `extent` are those of its role."""

    element: Element
    shape: tuple[int, ...]
    on_host: bool
    kind: str
    extent: int

    def draw(self, rng: np.random.Generator, dyadic: bool = False) -> Any:
        if self.element.is_float:
            extent = 1 if self.element is Element.f4E2M1FN else self.extent
            values = _floats(rng, self.shape, self.kind, extent, dyadic)
        else:
            values = _integers(rng, self.shape, self.kind, self.extent, self.element)
        array = cast(np.asarray(values), self.element, "down")
        return array.item() if self.on_host else array


def random_inputs(
    module: ModuleOp, sizes: Mapping[str, int], seed: int = 0, entry: str | None = None, dyadic: bool = False
) -> list[Any]:
    """NumPy arguments for an `epi` program, and Python numbers for its host scalars.

    Floats are normal, and a matmul's second operand is scaled by K^-0.5. With `dyadic` they are multiples
    of 1/4 from -1 to 1, so that sums are exact. Raises ValueError if `sizes` do not suit the program.
    """
    rng = np.random.default_rng(seed)
    return [recipe.draw(rng, dyadic) for recipe in recipes(epi_function(module, entry), sizes)]


def recipes(function: epi.FuncOp, sizes: Mapping[str, int]) -> list[Recipe]:
    types = [type_of(argument) for argument in function.body.args]
    if missing := sorted(bindings([each.shape for each in types]).keys() - sizes.keys()):
        raise ValueError(f"@{function.sym_name} needs a size for {', '.join(missing)}")
    check_facts(function.facts, sizes)
    roles = _roles(function)
    found: list[Recipe] = []
    for argument, wanted in zip(function.body.args, types, strict=True):
        on_host = isinstance(wanted, ScalarType)
        role = roles.get(
            argument, _Role("scale" if on_host or wanted.element is Element.f8E8M0FNU else "plain")
        )
        extent = Dim.of(role.extent).evaluate(sizes)
        found.append(Recipe(wanted.element, shape_of(wanted, sizes), on_host, role.kind, extent))
    return found


def _floats(rng: np.random.Generator, shape: tuple[int, ...], kind: str, extent: int, dyadic: bool) -> Array:
    if kind == "scale":
        return np.exp2(rng.integers(-1, 2, shape)) if dyadic else rng.uniform(0.5, 1.5, shape)
    if dyadic:
        return rng.integers(-4, 5, shape, np.int8) / np.float32(4)
    return rng.standard_normal(shape, np.float32) * np.float32(
        max(extent, 1) ** (-0.5 if kind == "weights" else 0)
    )


def _integers(
    rng: np.random.Generator, shape: tuple[int, ...], kind: str, extent: int, element: Element
) -> Array:
    if kind == "ends" and 0 not in shape:
        shares = np.cumsum(np.exp(rng.normal(0, 0.5, shape)))
        return np.rint(shares / shares[-1] * extent).reshape(shape)
    if kind == "index":
        return rng.integers(0, max(extent, 1), shape)
    if kind == "distinct index":
        count = math.prod(shape)
        return rng.choice(max(extent, count), count, replace=False).reshape(shape)
    if element.is_packed:
        return rng.integers(*integer_range(element), shape, endpoint=True)
    if kind == "bits" and element is not Element.i1:
        return np.frombuffer(rng.bytes(math.prod(shape) * element.bits // 8), DTYPES[element]).reshape(shape)
    low, high = {Element.i1: (0, 1), Element.ui8: (0, 8)}.get(element, (1, 4) if kind == "scale" else (-4, 4))
    return rng.integers(low, high + 1, shape)


def _roles(function: epi.FuncOp) -> dict[SSAValue, _Role]:
    """The role of each value that has one, found backwards from its uses."""
    roles: dict[SSAValue, _Role] = {}
    matmuls = (each for op in function.walk() if isinstance(op, epi.MatmulLikeOp) for each in op.terms)
    in_weights = sources_of(each.operands[1] for each in matmuls)
    for op in function.walk(reverse=True):
        if isinstance(op, epi.PointwiseOp) and op.mnemonic in ("and", "shr") and op.result in in_weights:
            roles[op.operands[0]] = _Role("bits")
        if isinstance(op, epi.KernelOp):
            roles.update(
                (value, roles[each])
                for value, each in zip(op.yielded, op.results, strict=True)
                if each in roles
            )
        if isinstance(op, epi.EpiOp):
            roles.update(_operand_roles(op))
            if op.mnemonic in _PASSES_ROLE_ON:
                roles.update(
                    (operand, roles[each]) for each in op.results if each in roles for operand in op.operands
                )
    return roles


def _operand_roles(op: epi.EpiOp) -> Iterator[tuple[SSAValue, _Role]]:
    operands = tuple(op.operands)
    shapes = [type_of(operand).shape for operand in operands]
    match op:
        case epi.MatmulLikeOp():
            for matmul in op.terms:
                yield matmul.operands[1], _Role("weights", type_of(matmul.operands[0]).shape[-1])
                yield from ((scale, _Role("scale")) for scale in matmul.scales)
                if matmul.ends:
                    yield matmul.ends, _Role("ends", shapes[0][0 if matmul.grouped_axis == "m" else 1])
        case epi.GroupIndexOp():
            yield operands[0], _Role("ends", type_of(op.result).shape[0])
        case epi.GatherOp():
            yield operands[1], _Role("index", shapes[0][0])
        case epi.ScatterOp():
            yield operands[1], _Role("index" if op.adds else "distinct index", shapes[0][0])
        case epi.PointwiseOp() if op.mnemonic == "cmp":
            for one, other in (operands, operands[::-1]):
                if isinstance(one.owner, epi.IotaOp):
                    yield other, _Role("index", type_of(one).shape[one.owner.axis])
        case _:
            pass

"""What the rule for an ATen operator works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects.core.dims import Dim
from ...dialects.core.types import Element
from . import private
from .conversions import conformed, converted, element_for, rounded
from .graphs import arguments, is_tensor, name_of, tensors, val
from .symbolic_sizes import Sizes
from .writer import Writer

PACKED = torch.float4_e2m1fn_x2
"""Two `f4E2M1FN` along the contiguous axis. Only a matmul's operands may have it."""


class Kind(Enum):
    MATMUL = auto()
    VIEW = auto()  # moves no data
    POINTWISE = auto()
    MOVE = auto()  # joins, scatters or gathers
    REDUCTION = auto()
    RANDOM = auto()  # gives other values than in Inductor, so it cannot be computed in both
    SCATTER = auto()  # of whole rows, which the backend leaves to Inductor


@dataclass(frozen=True)
class Call:
    """One node. A value may lack axes along which it is constant, and be wider than its node's type."""

    node: Node
    w: Writer
    sizes: Sizes
    value: Callable[[Any], SSAValue]
    """That of a node, a size or a number."""
    may_skip: Callable[[Node], bool]
    """Whether a rule may look past a node to its operands: it is no argument, and need not be rounded."""
    is_required: bool
    """Whether PyTorch cannot compute the node instead, so that even a pass through memory is worth it."""

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """A number that was symbolic, and is no longer, is given as a plain one."""

        def settled(node: Node) -> Any:
            number = private.settled(val(node))
            return number if isinstance(number, int | float) else node

        return {name: torch.fx.map_arg(each, settled) for name, each in arguments(self.node).items()}

    def __getitem__(self, name: str) -> Any:
        return self._arguments.get(name)

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def args(self) -> list[Any]:
        return list(self._arguments.values())

    @property
    def element(self) -> Element:
        """That of the first result, in PyTorch."""
        return element_for(tensors(self.node)[0].dtype)

    def shape(self, node: Node | None = None) -> tuple[Dim, ...]:
        """That of a node's first result, in PyTorch."""
        return self.sizes.shape(tensors(node or self.node)[0].shape)

    def whole(self, node: Node) -> SSAValue:
        """A node's value, with all its axes."""
        return self.w.broadcast(self.value(node), self.shape(node))

    def stored(self, argument: Any, element: Element | None = None) -> SSAValue:
        """An operand as a tensor of the result's type, or of another, would hold it."""
        element = element or self.element
        if not isinstance(number := private.settled(val(argument)), int | float):
            return rounded(self.w, self.value(argument), element)
        constant = self.w.constant(converted(number, element))
        return self.w.cast(constant, element) if element is Element.i64 else constant

    def promoted(self, argument: Any) -> SSAValue:
        """An operand of arithmetic in the result's type. An integer wraps into it, and a float stays wide."""
        if self.element is Element.i1:
            return self.value(argument)
        if not self.element.is_float:
            return self.stored(argument)
        if isinstance(argument, int):
            return self.w.constant(float(argument))
        return conformed(self.w, self.value(argument), self.element)

    def axis(self, axis: int, of: Node) -> int:
        return axis % max(val(of).dim(), 1)


Rule = Callable[[Call], SSAValue | Sequence[SSAValue]]
RULES: dict[str, tuple[Kind, Rule]] = {}
"""By operator name. The `aten_` modules fill it."""


def rule(kind: Kind, names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), (kind, function)))
        return function

    return register


def kind_of(node: Node) -> Kind | None:
    """None for a node with no rule. Picking one of several results is a view if they are views."""
    name = name_of(node)
    if name == "getitem":
        whole = kind_of(node.all_input_nodes[0]) if is_tensor(node) else None
        return whole if whole in (None, Kind.VIEW) else Kind.POINTWISE
    if name in ("max", "min") and "other" in arguments(node):
        return Kind.POINTWISE
    if name == "view" and "dtype" in arguments(node):
        return Kind.POINTWISE
    return RULES[name][0] if name in RULES and tensors(node) else None

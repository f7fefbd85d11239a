"""What the rule for an ATen operator works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from ...dialects.dims import Dim
from ...dialects.types import Element
from ...runtime.elements import STORAGE
from .graphs import Unsupported, arguments, is_tensor, name_of, tensors, val
from .sizes import Sizes
from .writer import Writer, element_of

DTYPES = {
    Element(name): getattr(torch, storage.dtype) for name, storage in STORAGE.items() if name != "f4E2M1FN"
}
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}
PACKED = torch.float4_e2m1fn_x2
"""Two `f4E2M1FN` along the contiguous axis. Only a product's operands may have it."""


def element_for(dtype: torch.dtype) -> Element:
    if dtype not in _ELEMENTS:
        raise Unsupported(f"fgc has no {dtype}")
    return _ELEMENTS[dtype]


class Kind(Enum):
    PRODUCT = auto()
    VIEW = auto()  # moves no data
    POINTWISE = auto()
    MOVE = auto()  # joins, scatters or gathers
    REDUCTION = auto()


@dataclass(frozen=True)
class Call:
    """One node. A value may lack axes along which it is constant, and be wider than its node's type."""

    node: Node
    w: Writer
    sizes: Sizes
    value: Callable[[Any], SSAValue]
    """That of a node, a size or a number."""
    is_computed: Callable[[Node], bool]
    """Whether a node is among those translated, and not an argument."""

    def __getitem__(self, name: str) -> Any:
        return arguments(self.node).get(name)

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def args(self) -> list[Any]:
        return list(arguments(self.node).values())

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

    def promoted(self, argument: Any) -> SSAValue:
        """An operand that is at least as wide as the result."""
        if self.element.is_float and isinstance(argument, int):
            return self.w.constant(float(argument))
        value = self.value(argument)
        if self.element.is_float and not element_of(value).is_float:
            return self.w.cast(value, Element.f32)
        return self.w.cast(value, Element.i64) if self.element is Element.i64 else value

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

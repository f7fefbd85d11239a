"""Giving an operand whose rows are not aligned the strides that TMA needs.

Inductor writes a padded tensor from the kernel that would have written the plain one, so this is often free.
"""

from typing import Any

import torch
from torch.fx import Node

from . import private
from .graphs import add_call, arguments, aten, inverse, is_aligned, memory_order, name_of, size_before, val

_ALIGNMENT = 16


def can_be_padded(tensor: torch.Tensor) -> bool:
    """Whether a copy with longer rows would suit TMA, in every call."""
    length = private.settled(tensor.shape[memory_order(tensor)[-1]])
    is_plain = tensor.dtype in (torch.bfloat16, torch.float16, torch.float32)
    return is_plain and isinstance(length, int) and length > 1


def _lengthens_rows(user: Node, node: Node) -> bool:
    """Whether a node only appends to another's rows. Inductor may have padded a tensor for another matmul."""
    given: dict[str, Any] = arguments(user) if name_of(user) in ("cat", "constant_pad_nd") else {}
    if "pad" in given:
        before, after, *others = given["pad"]
        return before == 0 and isinstance(after, int) and after > 0 and not any(others)
    if "tensors" in given:
        first, *others = given["tensors"]
        is_filling = all(name_of(each) == "full" for each in others)
        return first is node and is_filling and given["dim"] in (-1, val(node).dim() - 1)
    return False


def with_aligned_rows(matmul: Node, node: Node) -> Node:
    """For a tensor with its axes in the order of memory: its values, in a tensor with longer rows."""
    while name_of(node) == name_of(inner := node.all_input_nodes[0] if node.args else node) == "permute":
        if list(arguments(node)["dims"]) != inverse(arguments(inner)["dims"]):
            break
        node = inner.all_input_nodes[0]
    lengthened = (each for each in node.users if _lengthens_rows(each, node))
    in_order = list(range(val(node).dim()))
    padded = next((n for n in lengthened if is_aligned(val(n)) and memory_order(val(n)) == in_order), None)
    if padded is None:
        amount = -val(node).shape[-1] % (_ALIGNMENT // val(node).element_size())
        padded = add_call(matmul, aten.constant_pad_nd.default, node, [0, private.settled(amount)])
    shape, strides = (
        [size_before(matmul, each) if isinstance(each, torch.SymInt) else each for each in sizes]
        for sizes in (val(node).shape, val(padded).stride())
    )
    # After a slice, Inductor would compute the tensor again for each kernel that takes it.
    return add_call(matmul, aten.as_strided.default, padded, shape, strides)

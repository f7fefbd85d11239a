"""Defining ops in PyTorch's namespace `fgc`."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("fgc", "FRAGMENT")
Function = Callable[..., Any]


def composite(schema: str, fn: Function) -> Function:
    """An op that Dynamo records whole, and that AOTAutograd traces through."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, fn, "CompositeImplicitAutograd")
    return getattr(torch.ops.fgc, name).default


def opaque(schema: str, fn: Function, fake: Function, on_cpu: Function | None = None) -> Function:
    """An op that a compiler calls as it is, with the strides of its trace. It has no derivative."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, fn, "CompositeExplicitAutograd")
    if on_cpu:
        _LIBRARY.impl(name, on_cpu, "CPU")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fgc::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fgc, name).default

"""Lowers the variant that suits given sizes."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..backends.plan import Variant
from .compile import size_class_of
from .lowering import Lowered, lower


def lower_tuned(module: ModuleOp, sizes: Mapping[str, int] | None, **options: Any) -> Lowered:
    """`sizes` has every size name, or is None for the general variant. `options` are those of `lower`."""
    general = lower(module, **options)
    variant = Variant() if sizes is None else Variant(size_class_of(general.plan, sizes))
    return general if variant == Variant() else lower(module, **options, variant=variant)

"""The `set-target` pass."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..backends.targets import DEFAULT_ARCH, TARGETS
from ..dialects.core.attributes import set_attr
from ..dialects.core.ops import Function


@dataclass(frozen=True)
class SetTarget(ModulePass):
    """Write the architecture and the backend on each function, where every later pass reads them."""

    name = "set-target"

    target: str | None = None
    backend: Literal["cutedsl", "evt"] | None = None
    mainloop: Literal["wgmma", "mma_sync", "tcgen05"] | None = None

    def __post_init__(self) -> None:
        if self.target is not None and self.target not in TARGETS:
            raise ValueError(f"target must be one of {', '.join(TARGETS)}, not {self.target!r}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, Function):
                self.record(function)

    def record(self, function: Function) -> None:
        """An option that is not given leaves what the function has."""
        set_attr(function, "target", self.target or function.attr("target") or DEFAULT_ARCH)
        for name in ("backend", "mainloop"):
            set_attr(function, name, getattr(self, name) or function.attr(name))

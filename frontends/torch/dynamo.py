"""The `torch.compile` backend."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from torch.fx import GraphModule

from . import private
from .choosing import Settings
from .fusing import fuse
from .joint import prepare
from .loss_fusing import fuse_losses
from .loss_shards import is_distributed
from .reporting import record
from .warm_start import WarmStart


def _has_dtensors(graph: GraphModule) -> bool:
    """AOTAutograd's key lacks a DTensor's own shard and process groups, so ranks would swap their graphs."""
    nodes = (node for each in graph.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    return any(is_distributed(node.meta.get("example_value")) for node in nodes)


class Backend:
    """Inductor, with fgc's kernels where they gain. Options that are not fgc's go to Inductor."""

    __name__ = "fgc"

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        others = dict(options or {})
        own = {each.name: others.pop(each.name) for each in fields(Settings) if each.name in others}
        for option, value in own.items():
            if not isinstance(value, bool):
                raise TypeError(f"the option {option} needs True or False, got {value!r}")
        settings = Settings(**{"tune": "max-autotune" in (mode or ""), **own})
        decisions, wrap = fuse_losses(graph, settings)
        compiled = private.inductor(
            graph,
            inputs,
            private.inductor_settings(mode, others),
            prepare,
            lambda part, label: fuse(part, label, settings),
            name,
            None if _has_dtensors(graph) else WarmStart(settings),
        )
        for decision in decisions:  # only now, as Dynamo starts again when a float has been fixed
            record(decision)
        return wrap(compiled)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        private.reset_cuda_graphs()


backend = Backend()

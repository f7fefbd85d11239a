"""What `models.py` times beside the two backends: eager calls of fgc, QuACK 0.6.5 and SonicMoE 0.1.2.

The calls of the two peers need a GPU.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from model_steps import FP8_RECIPES

EAGER = "fgc, eager"
BF16 = "inductor, bf16"
"""For a row in fp8, the same module as it was."""
_PEERS = {"loss": "quack", "loss-32768": "quack", "moe": "sonicmoe"}


def others(row: str, options: argparse.Namespace) -> list[str]:
    """A peer takes part if it is installed."""
    if row in FP8_RECIPES:
        return [BF16]
    if row not in _PEERS:
        return []
    has_peer = not options.smoke and importlib.util.find_spec(_PEERS[row]) is not None
    return [EAGER, *[_PEERS[row]] * has_peer]


def kernel_options(options: argparse.Namespace) -> dict[str, bool]:
    return {"fast_math": options.fast_math, "interpreter": options.smoke}


def use_own_experts(module: Any, options: argparse.Namespace) -> None:
    from fgc.frontends.torch import register_experts

    register_experts(kernel_options=kernel_options(options))
    for each in module.modules():
        if hasattr(each, "_apply_gate"):
            each.config._experts_implementation = "fgc"


def _sonicmoe(block: Any, is_tuned: bool) -> Callable[..., Any]:
    """It has no argument for QuACK's default configs, so the autotuner is left only those."""
    layer = importlib.import_module("sonicmoe").moe_TC_softmax_topk_layer
    if not is_tuned:
        tuning = importlib.import_module("quack.autotuner")
        config = importlib.import_module("quack.gemm_config").default_config(block.gate.weight.device)
        only, run = [tuning.AutotuneConfig(config=config)], tuning.Autotuner.__call__

        def untuned(tuner: Any, *operands: Any, **named: Any) -> Any:
            tuner.configs = only
            return run(tuner, *operands, **named)

        tuning.Autotuner.__call__ = untuned

    def call(hidden_states: Any) -> Any:
        up, down = (each.permute(1, 2, 0) for each in (block.experts.gate_up_proj, block.experts.down_proj))
        tokens, router = hidden_states.flatten(0, 1), block.gate
        result, *_ = layer(tokens, router.weight, up, None, down, None, router.top_k, 0, concat_layout=True)
        return result.view_as(hidden_states)

    return call


def call_of(name: str, row: str, module: Any, options: argparse.Namespace) -> Callable[..., Any]:
    """What one of `others` does in place of the module's forward pass."""
    from fgc.frontends.torch import linear_cross_entropy

    if name == "sonicmoe":
        return _sonicmoe(module, options.tune)
    if name == "quack":
        loss = importlib.import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
        return lambda x, labels: loss(
            x.flatten(0, 1), module.head.weight, labels.flatten(), tuned=options.tune
        )
    if row == "moe":
        return module
    own = kernel_options(options)
    return lambda x, labels: linear_cross_entropy(x, module.head.weight, labels, kernel_options=own)

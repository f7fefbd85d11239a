"""The `transformers` configurations of the models that `models.py` times."""

import argparse
from typing import Any

_NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "num_attention_heads"
_RARELY = 1e-6
"""A dropout that takes as long as any other, and leaves results comparable whoever draws the mask."""


def _sizes(*sizes: int, **more: Any) -> dict[str, Any]:
    return dict(zip(_NAMES, sizes, strict=True), use_cache=False, **more)


_LLAMA_1B = _sizes(2048, 8192, 16, 128256, 32, num_key_value_heads=8, tie_word_embeddings=True)
_EXPERTS = {"experts_implementation": "grouped_mm"}
_QWEN3_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _LLAMA_1B),
    "lora": ("llama", _LLAMA_1B | {"num_hidden_layers": 2}),
    "llama8b": (
        "llama",
        _sizes(4096, 14336, 1, 128256, 32, num_key_value_heads=8, attn_implementation="sdpa"),
    ),
    "qwen3": ("qwen3", _sizes(4096, 12288, 2, 151936, 32, num_key_value_heads=8, head_dim=128)),
    "qwen3moe": (
        "qwen3_moe",
        _sizes(2048, 6144, 2, 151936, 32, num_key_value_heads=4, head_dim=128, norm_topk_prob=True)
        | _QWEN3_EXPERTS
        | _EXPERTS,
    ),
    "gptoss": ("gpt_oss", _sizes(2880, 2880, 2, 201088, 64, num_local_experts=32) | _EXPERTS),
    "gemma2": ("gemma2", _sizes(2304, 9216, 2, 256000, 8)),
    "bert": (
        "bert",
        _sizes(768, 3072, 2, 30522, 12, hidden_dropout_prob=_RARELY, attention_probs_dropout_prob=_RARELY),
    ),
    "gpt2": ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}),
    "nanogpt": ("gpt2", {"num_hidden_layers": 2, "vocab_size": 50304}),
    "vit": ("vit", {"num_labels": 1000, "problem_type": "single_label_classification"}),
    "dit": ("vit", {"hidden_size": 1152, "num_hidden_layers": 2, "num_attention_heads": 16}),
}
"""A model type and its settings. nanoGPT and DiT take only their sizes from these."""

_SMALL = {"head_dim": 16, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
_SMALL |= {"image_size": 32, "num_key_value_heads": 8}


def config_of(model: str, options: argparse.Namespace) -> Any:
    import transformers

    kind, settings = _CONFIGS[model]
    if options.layers:
        settings = settings | {"num_hidden_layers": options.layers}
    if options.smoke:
        settings = settings | _sizes(128, 256, 1, 256, 8) | _SMALL
    return transformers.AutoConfig.for_model(kind, **settings)

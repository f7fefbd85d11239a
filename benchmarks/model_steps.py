"""The blocks and models that `models.py` times, each with a batch and a step."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any

MODELS = ("llama", "gpt2", "vit")
FP8_RECIPES = {
    "fp8-block": "block",
    "fp8-layer": "block",
    "fp8-tensorwise": "tensorwise",
    "fp8-rowwise": "rowwise",
}
"""By row. All but "block" are torchao's."""
ROWS = (
    *("llama-mlp", "gpt2-mlp", *(f"{model}-{use}" for model in MODELS for use in ("train", "infer"))),
    *("loss", "loss-32768", "moe", "layer", "qwen3moe-train", "llama-decode-1", "llama-decode-16"),
    *FP8_RECIPES,
)
_BLOCKS = {"loss": "llama-loss", "loss-32768": "llama-loss", "moe": "qwen3moe-moe", "layer": "llama-layer"}
_BLOCKS |= dict.fromkeys(FP8_RECIPES, "llama8b-residual") | {"fp8-layer": "llama8b-whole"}
_BATCHES = {
    **dict.fromkeys(("llama-train", "llama-infer", "qwen3moe-train", "loss"), (4, 2048)),
    "loss-32768": (16, 2048),
    "llama-decode-1": (1, 1),
    "llama-decode-16": (16, 1),
}
"""Sequences and their length, where those are not 16 and 1024."""
_CACHED_TOKENS = 1024

Step = Callable[[], list[Any]]


def _model_and_use(row: str) -> list[str]:
    return _BLOCKS.get(row, row).split("-")[:2]


def is_replayed(row: str) -> bool:
    """Whether the row is also timed in a CUDA graph."""
    return _model_and_use(row)[1] in ("mlp", "decode")


def _config(model: str, options: argparse.Namespace) -> Any:
    """Those of Llama-3.2-1B and -3-8B, two layers of Qwen3-30B-A3B, GPT-2 and ViT-B/16, with no dropout."""
    import transformers

    sizes: dict[str, Any] = {"num_hidden_layers": options.layers} if options.layers else {}
    if options.smoke:
        sizes |= {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 1}
        sizes |= {"intermediate_size": 128, "vocab_size": 256, "image_size": 32}
    if model == "llama":
        llama = {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "vocab_size": 128256,
        }
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        return transformers.LlamaConfig(**llama | heads | sizes, tie_word_embeddings=True, use_cache=False)
    if model == "llama8b":
        hidden, inner, heads, shared = (128, 256, 1, 1) if options.smoke else (4096, 14336, 32, 8)
        widths: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": inner}
        widths |= {"num_attention_heads": heads, "num_key_value_heads": shared}
        return transformers.LlamaConfig(**widths, use_cache=False, attn_implementation="sdpa")
    if model == "qwen3moe":
        qwen = {"hidden_size": 2048, "num_hidden_layers": 2, "vocab_size": 151936}
        qwen |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
        qwen |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        if options.smoke:
            sizes |= {"head_dim": 8, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
        return transformers.Qwen3MoeConfig(
            **qwen | sizes, norm_topk_prob=True, use_cache=False, experts_implementation="grouped_mm"
        )
    if model == "gpt2":
        return transformers.GPT2Config(
            **sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
        )
    return transformers.ViTConfig(**sizes, num_labels=1000, problem_type="single_label_classification")


def _block(model: str, use: str, config: Any, shape: tuple[int, int]) -> tuple[Any, dict[str, Any]]:
    import torch
    from model_blocks import Layer, Loss, ResidualMlp, WholeLayer
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
    from transformers.models.llama.modeling_llama import LlamaMLP
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    x = torch.randn(*shape, config.hidden_size, requires_grad=True)
    if use == "loss":
        return Loss(config), {"x": x, "labels": torch.randint(config.vocab_size, shape)}
    if use == "layer":
        return Layer(config, shape[1]), {"attended": x, "stream": torch.randn_like(x, requires_grad=True)}
    if use == "residual":
        return ResidualMlp(config), {"x": x}
    if use == "whole":
        return WholeLayer(config, shape[1]), {"x": x}
    if use == "moe":
        block = Qwen3MoeSparseMoeBlock(config)
        for each in block.parameters():
            torch.nn.init.normal_(each, std=config.initializer_range)
        return block, {"hidden_states": x}
    if model == "llama":
        return LlamaMLP(config), {"x": x}
    return GPT2MLP(4 * config.hidden_size, config), {"hidden_states": x}


def module_and_batch(row: str, options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers
    from model_blocks import Decoder

    model, use = _model_and_use(row)
    config = _config(model, options)
    shape = (2, 16) if options.smoke and use != "decode" else _BATCHES.get(row, (16, 1024))
    if use == "decode":
        decoder = Decoder(
            transformers.LlamaForCausalLM(config), shape[0], 16 if options.smoke else _CACHED_TOKENS
        )
        return decoder, {"input_ids": torch.randint(config.vocab_size, shape)}
    if use not in ("train", "infer"):
        return _block(model, use, config, shape)
    if model == "vit":
        images = torch.randn(2 if options.smoke else 128, 3, config.image_size, config.image_size)
        labels = torch.randint(config.num_labels, images.shape[:1])
        module, batch = transformers.ViTForImageClassification(config), {"pixel_values": images}
    else:
        labels = torch.randint(config.vocab_size, shape)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        module, batch = kind(config), {"input_ids": labels}
        module.loss_type = "ForCausalLM"  # without which GPT-2 logs a warning, and that breaks the graph
    return module.train(use == "train"), batch | ({"labels": labels} if use == "train" else {})


def use_fp8(recipe: str, module: Any) -> None:
    if recipe == "block":
        from fgc.frontends.torch import convert_to_fp8

        if (conversion := convert_to_fp8(module)).left:
            raise ValueError(str(conversion))
    else:
        float8 = importlib.import_module("torchao.float8")
        float8.convert_to_float8_training(module, config=float8.Float8LinearConfig.from_recipe_name(recipe))


def step_of(row: str, call: Callable[..., Any], module: Any, batch: dict[str, Any]) -> Step:
    """A forward pass, and for all but inference a backward pass. It gives the tensors to compare."""
    import torch

    leaves = [*module.parameters(), *(each for each in batch.values() if each.requires_grad)]
    use, given = _model_and_use(row)[1], list[Any]()

    def step() -> list[Any]:
        if use in ("infer", "decode"):
            with torch.no_grad():
                return [call(**batch).logits]
        output = call(**batch)
        results = output if use == "layer" else [output.loss if use == "train" else output]
        if not given:
            rng = torch.Generator(results[0].device).manual_seed(1)
            given.extend(
                each.new_empty(each.shape).normal_(generator=rng) if each.dim() else None for each in results
            )
        gradients = torch.autograd.grad(results, leaves, given)
        return [results[0], *[each for each in gradients if each.dim() > 1][-3:]]

    return step


def warm_up(row: str, module: Any, batch: dict[str, Any]) -> None:
    """An eager step on one sequence loads the libraries. A decoder's cache needs all of its own."""
    count = None if _model_and_use(row)[1] == "decode" else 1
    step_of(row, module, module, {name: each[:count] for name, each in batch.items()})()

"""The blocks and models that `models.py` times, each with a batch and a step."""

import argparse
from collections.abc import Callable
from typing import Any

MODELS = ("llama", "gpt2", "vit")
ROWS = ("llama-mlp", "gpt2-mlp", *(f"{model}-{use}" for model in MODELS for use in ("train", "infer")))

Step = Callable[[], list[Any]]


def _config(model: str, options: argparse.Namespace) -> Any:
    """Those of Llama-3.2-1B, GPT-2 and ViT-B/16, with no dropout."""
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
    if model == "gpt2":
        return transformers.GPT2Config(
            **sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
        )
    return transformers.ViTConfig(**sizes, num_labels=1000, problem_type="single_label_classification")


def module_and_batch(row: str, options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
    from transformers.models.llama.modeling_llama import LlamaMLP

    model, use = row.split("-")
    config = _config(model, options)
    shape = (
        (2, 16) if options.smoke else (4, 2048) if (model, use != "mlp") == ("llama", True) else (16, 1024)
    )
    if use == "mlp":
        x = torch.randn(*shape, config.hidden_size, requires_grad=True)
        if model == "llama":
            return LlamaMLP(config), {"x": x}
        return GPT2MLP(4 * config.hidden_size, config), {"hidden_states": x}
    if model == "vit":
        images = torch.randn(2 if options.smoke else 128, 3, config.image_size, config.image_size)
        labels = torch.randint(config.num_labels, images.shape[:1])
        module, batch = transformers.ViTForImageClassification(config), {"pixel_values": images}
    else:
        labels = torch.randint(config.vocab_size, shape)
        kind = transformers.LlamaForCausalLM if model == "llama" else transformers.GPT2LMHeadModel
        module, batch = kind(config), {"input_ids": labels}
        module.loss_type = "ForCausalLM"  # without which GPT-2 logs a warning, and that breaks the graph
    return module.train(use == "train"), batch | ({"labels": labels} if use == "train" else {})


def step_of(row: str, call: Callable[..., Any], module: Any, batch: dict[str, Any]) -> Step:
    """A forward pass, and for all but inference a backward pass. It gives the tensors to compare."""
    import torch

    leaves = [*module.parameters(), *(each for each in batch.values() if each.requires_grad)]
    gradient = torch.randn_like(leaves[-1])

    def step() -> list[Any]:
        if row.endswith("infer"):
            with torch.no_grad():
                return [call(**batch).logits]
        result = call(**batch)
        result, given = (result, gradient) if row.endswith("mlp") else (result.loss, None)
        gradients = torch.autograd.grad(result, leaves, given)
        return [result, *[each for each in gradients if each.dim() > 1][-3:]]

    return step

"""The blocks and models that `models.py` times, each with a batch and a step."""

import argparse
import copy
import importlib
from collections.abc import Callable
from typing import Any

from model_configs import config_of

MODELS = ("llama", "gpt2", "vit")
FP8_RECIPES = {
    "fp8-block": "block",
    "fp8-layer": "block",
    "fp8-tensorwise": "tensorwise",
    "fp8-rowwise": "rowwise",
}
"""By row. All but "block" are torchao's."""
_TWO_LAYERS = ("qwen3moe", "qwen3", "gptoss", "gemma2", "bert", "lora", "dit", "nanogpt")
ROWS = (
    *("llama-mlp", "gpt2-mlp", *(f"{model}-{use}" for model in MODELS for use in ("train", "infer"))),
    *("loss", "loss-32768", "moe", "layer", "llama-decode-1", "llama-decode-16"),
    *(f"{model}-train" for model in _TWO_LAYERS),
    *FP8_RECIPES,
)
PACKAGES = {"lora-train": "peft", "fp8-tensorwise": "torchao", "fp8-rowwise": "torchao"}
"""What a row needs besides `transformers`."""
_BLOCKS = {"loss": "llama-loss", "loss-32768": "llama-loss", "moe": "qwen3moe-moe", "layer": "llama-layer"}
_BLOCKS |= dict.fromkeys(FP8_RECIPES, "llama8b-residual") | {"fp8-layer": "llama8b-whole"}
_BATCHES = {
    **dict.fromkeys(("llama-train", "llama-infer", "qwen3moe-train", "loss"), (4, 2048)),
    **dict.fromkeys(("qwen3-train", "gemma2-train", "lora-train"), (4, 2048)),
    "gptoss-train": (4, 1024),
    "bert-train": (32, 512),
    "dit-train": (64, 256),
    "loss-32768": (16, 2048),
    "llama-decode-1": (1, 1),
    "llama-decode-16": (16, 1),
}
"""Sequences and their length, where those are not 16 and 1024."""
_CACHED_TOKENS = 1024

Step = Callable[[], list[Any]]


def _model_and_use(row: str) -> list[str]:
    return _BLOCKS.get(row, row).split("-")[:2]


def has_gradients(row: str) -> bool:
    return _model_and_use(row)[1] not in ("infer", "decode")


def is_replayed(row: str) -> bool:
    """Whether the row is also timed in a CUDA graph."""
    return _model_and_use(row)[1] in ("mlp", "decode")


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
    from model_blocks import Decoder, DiffusionTransformer, NanoGpt

    model, use = _model_and_use(row)
    config = config_of(model, options)
    shape = (2, 16) if options.smoke and use != "decode" else _BATCHES.get(row, (16, 1024))
    if use == "decode":
        decoder = Decoder(
            transformers.LlamaForCausalLM(config), shape[0], 16 if options.smoke else _CACHED_TOKENS
        )
        return decoder, {"input_ids": torch.randint(config.vocab_size, shape)}
    if use not in ("train", "infer"):
        return _block(model, use, config, shape)
    if model == "dit":
        patches, noise = torch.randn(2, *shape, DiffusionTransformer.PATCH)
        batch = {"patches": patches, "condition": torch.randn(shape[0], config.hidden_size), "noise": noise}
        return DiffusionTransformer(config), batch
    if model == "nanogpt":
        tokens, labels = torch.randint(config.vocab_size, (2, *shape))
        return NanoGpt(config).float(), {"tokens": tokens, "labels": labels}
    if model == "vit":
        images = torch.randn(2 if options.smoke else 128, 3, config.image_size, config.image_size)
        labels = torch.randint(config.num_labels, images.shape[:1])
        module, batch = transformers.ViTForImageClassification(config), {"pixel_values": images}
    else:
        labels = torch.randint(config.vocab_size, shape)
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = transformers.BertForMaskedLM if model == "bert" else causal[type(config)]
        module, batch = kind(config), {"input_ids": labels}
        module.loss_type = "ForCausalLM"  # without which GPT-2 logs a warning, and that breaks the graph
    if model == "lora":
        peft = importlib.import_module("peft")
        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        module = peft.get_peft_model(module, adapters, autocast_adapter_dtype=False)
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

    leaves = [each for each in (*module.parameters(), *batch.values()) if each.requires_grad]
    use, given = _model_and_use(row)[1], list[Any]()

    def step() -> list[Any]:
        if not has_gradients(row):
            with torch.no_grad():
                return [call(**batch).logits]
        output = call(**batch)
        results = output if use == "layer" else [output["loss"] if use == "train" else output]
        if not given:
            rng = torch.Generator(results[0].device).manual_seed(1)
            drawn = (
                each.new_empty(each.shape, dtype=torch.bfloat16).normal_(generator=rng) for each in results
            )
            given.extend(
                own.to(each.dtype) if each.dim() else None for own, each in zip(drawn, results, strict=True)
            )
        gradients = torch.autograd.grad(results, leaves, given)
        return [results[0], *[each for each in gradients if each.dim() > 1][-3:]]

    return step


def step_in_f32(row: str, module: Any, batch: dict[str, Any]) -> list[Any]:
    """The step of an eager copy in f32. To save memory, it takes the batch in four parts."""
    import torch
    from torch.utils.checkpoint import checkpoint

    exact, use = copy.deepcopy(module).float(), _model_and_use(row)[1]
    for each in exact.modules():
        if hasattr(each, "_apply_gate"):
            each.config._experts_implementation = "eager"
        if hasattr(each, "uses_autocast"):
            each.uses_autocast = False

    def one(**part: Any) -> Any:
        return exact(**part)["loss"] if use == "train" else exact(**part)

    def call(**whole: Any) -> Any:
        quarters = zip(*(each.chunk(4) for each in whole.values()), strict=True)
        parts: list[Any] = [
            checkpoint(one, use_reentrant=False, **dict(zip(whole, each, strict=True))) for each in quarters
        ]
        if use == "layer":
            return [torch.cat(each) for each in zip(*parts, strict=True)]
        joined = torch.cat(parts) if parts[0].dim() else torch.stack(parts).mean()
        return {"loss": joined} if use == "train" else joined

    wide = {name: each.float() if each.is_floating_point() else each for name, each in batch.items()}
    return step_of(row, call, exact, wide)()


def warm_up(row: str, module: Any, batch: dict[str, Any]) -> None:
    """An eager step on one sequence loads the libraries. A decoder's cache needs all of its own."""
    count = None if _model_and_use(row)[1] == "decode" else 1
    step_of(row, module, module, {name: each[:count] for name, each in batch.items()})()

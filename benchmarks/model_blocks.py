"""The rows of `models.py` that are no module of `transformers` as they stand."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama


class Loss(nn.Module):
    """A language model's head and its cross-entropy."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())


class Layer(nn.Module):
    """A Llama from one attention's output to the next one's inputs, and the residual stream there."""

    def __init__(self, config: Any, length: int) -> None:
        super().__init__()
        self.layer = llama.LlamaDecoderLayer(config, 0)
        self.cos, self.sin = llama.LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(length)[None])

    def forward(self, attended: Tensor, stream: Tensor) -> tuple[Tensor, ...]:
        layer, attention = self.layer, self.layer.self_attn
        stream = stream + attention.o_proj(attended)
        stream = stream + layer.mlp(layer.post_attention_layernorm(stream))
        x = layer.input_layernorm(stream)
        q, k, v = (
            each(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        return stream, *llama.apply_rotary_pos_emb(q, k, self.cos, self.sin), v


class ResidualMlp(nn.Module):
    """A Llama's MLP, with its norm and the residual sum."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm, self.mlp = llama.LlamaRMSNorm(config.hidden_size), llama.LlamaMLP(config)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


class WholeLayer(nn.Module):
    """A Llama's layer, causal attention included."""

    def __init__(self, config: Any, length: int) -> None:
        super().__init__()
        self.layer = llama.LlamaDecoderLayer(config, 0)
        self.cos, self.sin = llama.LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(length)[None])

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, position_embeddings=(self.cos, self.sin))


class Decoder(nn.Module):
    """Decodes one token for each sequence, always from a static cache that is half full."""

    def __init__(self, model: Any, sequences: int, length: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.cache = model.eval(), transformers.StaticCache(config, max_cache_len=length)
        self.cache.early_initialization(
            sequences, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        for layer in self.cache.layers:
            layer.keys.normal_()
            layer.values.normal_()
        self.position = torch.tensor(length // 2)

    def forward(self, input_ids: Tensor) -> Any:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(self.position)
        return self.model(input_ids=input_ids, past_key_values=self.cache, use_cache=True)


class _Attention(nn.Module):
    """With one linear layer for Q, K and V."""

    def __init__(self, config: Any, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal, width = config.num_attention_heads, is_causal, config.hidden_size
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.out(attended.transpose(1, 2).flatten(2))


def _mlp(width: int, approximate: str) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(approximate), nn.Linear(4 * width, width))


class NanoGpt(nn.Module):
    """As nanoGPT trains: under autocast, with a tied head, and returning the logits beside the loss."""

    uses_autocast = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.norm = config.hidden_size, nn.LayerNorm(config.hidden_size)
        self.words, self.places = (nn.Embedding(n, width) for n in (config.vocab_size, config.n_positions))
        self.branches = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), branch)
            for _ in range(config.num_hidden_layers)
            for branch in (_Attention(config, is_causal=True), _mlp(width, "none"))
        )
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=config.initializer_range)

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with torch.autocast(tokens.device.type, torch.bfloat16, self.uses_autocast):
            x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
            for branch in self.branches:
                x = x + branch(x)
            logits = F.linear(self.norm(x), self.words.weight)
            return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class DiffusionTransformer(nn.Module):
    """A DiT. Each sample's condition shifts and scales the norms, and gates the branches."""

    PATCH = 16

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, layers = config.hidden_size, range(config.num_hidden_layers)
        self.first, self.last = nn.Linear(self.PATCH, width), nn.Linear(width, self.PATCH)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(width, 6 * width), _Attention(config, False), _mlp(width, "tanh")])
            for _ in layers
        )

    def forward(self, patches: Tensor, condition: Tensor, noise: Tensor) -> dict[str, Tensor]:
        x = self.first(patches)
        for layer in self.layers:
            modulation, *branches = layer.children()
            parts = modulation(F.silu(condition))[:, None].chunk(6, -1)
            for branch, (shift, scale, gate) in zip(branches, (parts[:3], parts[3:]), strict=True):
                x = x + gate * branch(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return {"loss": F.mse_loss(self.last(F.layer_norm(x, x.shape[-1:])), noise)}

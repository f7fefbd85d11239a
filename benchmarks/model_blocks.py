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

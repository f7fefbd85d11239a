"""Seeded random GEMMs with the widths of public models' layers, for training and for serving."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_DENSE = {
    # The model's width, that of Q, K and V together, that of the MLP, and whether the MLP has a gate.
    "GPT-2": (768, 2304, 3072, False),
    "Qwen2.5-0.5B": (896, 1152, 4864, True),
    "BERT-large": (1024, 3072, 4096, False),
    "DiT-XL": (1152, 3456, 4608, False),
    "Gemma-3-1B": (1152, 1536, 6912, True),
    "Qwen2.5-1.5B": (1536, 2048, 8960, True),
    "Llama-3.2-1B": (2048, 3072, 8192, True),
    "Gemma-2-2B": (2304, 4096, 9216, True),
    "Qwen3-4B": (2560, 6144, 9728, True),
    "Llama-3.2-3B": (3072, 5120, 8192, True),
    "Qwen2.5-7B": (3584, 4608, 18944, True),
    "Gemma-3-12B": (3840, 8192, 15360, True),
    "Llama-2-7B": (4096, 12288, 11008, True),
    "Llama-3-8B": (4096, 6144, 14336, True),
    "Qwen3-32B": (5120, 10240, 25600, True),
    "Gemma-3-27B": (5376, 8192, 21504, True),
    "Llama-3-70B": (8192, 10240, 28672, True),
}
_EXPERTS = {
    # The model's width, an expert's, how many experts there are, and how many a token takes.
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "Qwen3-235B-A22B": (4096, 1536, 128, 8),
    "Mixtral-8x7B": (4096, 14336, 8, 2),
}
_MOST_ROUTED_ROWS = 65536
_NARROW = """%y = epi.cast %acc {to = bf16}
  epi.return %y"""
PROGRAMS = {
    "forward": f"""epi.func @forward(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {{
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  {_NARROW}
}}""",
    "dgrad": f"""epi.func @dgrad(%dy: tensor<M x K x bf16>, %w: tensor<K x N x bf16>) {{
  %acc = epi.matmul %dy, %w
  {_NARROW}
}}""",
    "wgrad": """epi.func @wgrad(
    %dy: tensor<K x M x bf16>, %x: tensor<K x N x bf16>, %grad: tensor<M x N x f32>) {
  %dyt = epi.transpose %dy
  %acc = epi.matmul %dyt, %x
  %sum = epi.add %grad, %acc
  epi.return %sum
}""",
    "experts": f"""epi.func @experts(
    %x: tensor<M x K x bf16>, %w: tensor<G x N x K x bf16>, %ends: tensor<G x i32>) {{
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %x, %wt, %ends
  {_NARROW}
}}""",
    "experts_kn": f"""epi.func @experts_kn(
    %x: tensor<M x K x bf16>, %w: tensor<G x K x N x bf16>, %ends: tensor<G x i32>) {{
  %acc = epi.grouped_matmul %x, %w, %ends
  {_NARROW}
}}""",
}
FORMS = ("forward", "dgrad", "wgrad", "grouped")


@dataclass(frozen=True)
class Layer:
    model: str
    program: str
    m: int
    n: int
    k: int
    groups: int = 0

    @property
    def form(self) -> str:
        return "grouped" if self.groups else self.program

    @property
    def sizes(self) -> dict[str, int]:
        return {"M": self.m, "N": self.n, "K": self.k} | ({"G": self.groups} if self.groups else {})

    def arguments(self, device: str) -> list[Tensor]:
        """Normal values, with the second operand scaled by K^-0.5.

        The groups' sizes are in proportion to exp(normal(0, 0.5)).
        """
        generator, (m, n, k) = torch.Generator(device).manual_seed(0), (self.m, self.n, self.k)
        normal = functools.partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        weights = (*[self.groups] * bool(self.groups), *((n, k) if self._is_transposed else (k, n)))
        operands = [normal((k, m) if self.program == "wgrad" else (m, k)), normal(weights).mul_(k**-0.5)]
        if self.groups:
            shares = (normal(self.groups).float() / 2).exp().cumsum(0)
            return [*operands, (shares / shares[-1] * m).round().int()]
        return [*operands, *([normal((m, n)).float()] if self.program == "wgrad" else [])]

    @property
    def _is_transposed(self) -> bool:
        return self.program in ("forward", "experts")

    def output(self, args: list[Tensor]) -> Tensor:
        """A weight gradient is added in place. Any other result starts full of NaN."""
        return args[2] if self.program == "wgrad" else args[0].new_full((self.m, self.n), torch.nan)

    def peer(self, args: list[Tensor], out: Tensor) -> Callable[[], Tensor]:
        """cuBLAS, or `torch._grouped_mm`."""
        a, b = args[0], args[1].mT if self._is_transposed else args[1]
        if self.groups:
            return lambda: torch._grouped_mm(a, b, offs=args[2])
        if self.program == "wgrad":
            return lambda: torch.addmm(args[2], a.T, b, out_dtype=torch.float32, out=out)
        return lambda: torch.mm(a, b, out=out)


def random_layers(seed: int, most_tokens: int = 32768) -> Iterator[Layer]:
    """The forms take turns. The logarithm of the number of tokens is uniform."""
    rng = random.Random(seed)
    for form in itertools.cycle(FORMS):
        tokens = round(most_tokens ** rng.random())
        if form == "grouped":
            model, (width, inner, groups, taken) = rng.choice(list(_EXPERTS.items()))
            n, k = rng.choice([(2 * inner, width), (width, inner)])
            rows = min(tokens * taken, _MOST_ROUTED_ROWS)
            yield Layer(model, rng.choice(["experts", "experts_kn"]), rows, n, k, groups)
            continue
        model, (width, qkv, inner, gated) = rng.choice(list(_DENSE.items()))
        up = inner * rng.choice((1, 1 + gated))  # with the gate's weights or apart from them
        outputs, inputs = rng.choice([(qkv, width), (width, width), (up, width), (width, inner)])
        sizes = {
            "forward": (tokens, outputs, inputs),
            "dgrad": (tokens, inputs, outputs),
            "wgrad": (outputs, inputs, tokens),
        }
        yield Layer(model, form, *sizes[form])

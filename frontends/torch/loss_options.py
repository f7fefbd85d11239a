"""What the loss's custom ops need besides their tensors, and how many GEMMs follow from it."""

import enum
import functools
import json
from dataclasses import asdict, dataclass

import torch

_VERSION = 1


@dataclass(frozen=True)
class Form:
    """How a logit follows from the linear layer's result u: `scale * u`, or `cap * tanh(scale * u)`."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def steepness(self) -> float:
        """The derivative at 0."""
        return self.scale * (1.0 if self.cap is None else self.cap)

    def times(self, factor: float) -> "Form":
        return Form(self.scale * factor) if self.cap is None else Form(self.scale, self.cap * factor)


class Route(enum.Enum):
    """When the gradients are found."""

    NEVER = enum.auto()
    """None is wanted. One GEMM."""
    AT_ONCE = enum.auto()
    """In the forward pass, a chunk at a time. Three GEMMs."""
    WEIGHT_LATER = enum.auto()
    """As AT_ONCE, in one chunk. The weight's GEMM is in the backward pass, and writes the final gradient."""
    FROM_HELD = enum.auto()
    """In the backward pass, from all the tokens' exponentials. Three GEMMs."""
    AGAIN = enum.auto()
    """In the backward pass, a chunk at a time. Four GEMMs."""


@dataclass(frozen=True)
class LossOptions:
    ignore_index: int = -100
    smoothing: float = 0.0
    form: Form = Form()
    stored: Form | None = None
    """The form of the logits that are a result, if any are."""
    stored_element: str = "bf16"
    every_logsumexp: bool = False
    """Whether an ignored token's logsumexp is needed."""
    may_hold: bool = False
    """Whether memory for tokens times vocabulary is a fair price for a GEMM."""
    groups: tuple[str, ...] = ()
    """The names of the process groups that share the vocabulary, from the outermost on."""
    classes: int | None = None
    """The whole vocabulary's size, if it is shared."""
    fast_math: bool = False
    interpreter: bool = False
    is_one_chunk: bool = False
    """Whether the weight learns, and the tokens are known to be few enough for WEIGHT_LATER."""

    def why_again(self, dtype: torch.dtype) -> str | None:
        """What keeps the exponentials from being written before their sum is known."""
        if dtype != torch.bfloat16:
            return "float16 lacks the range for the exponentials"
        if self.smoothing and self.form.cap is not None:
            return "label smoothing with a soft cap needs the softmax's sum first"
        return None

    def route(self, dtype: torch.dtype, learns: bool, has_weights: bool) -> Route:
        if not learns:
            return Route.NEVER
        if self.why_again(dtype):
            return Route.AGAIN
        if has_weights:
            return Route.WEIGHT_LATER if self.is_one_chunk else Route.AT_ONCE
        return Route.FROM_HELD if self.may_hold else Route.AGAIN

    def encoded(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})


@functools.lru_cache(256)
def decoded(text: str) -> LossOptions:
    fields = json.loads(text)
    if (version := fields.pop("version")) != _VERSION:
        raise ValueError(f"fgc's loss reads options of version {_VERSION}, got {version!r}")
    for name in ("form", "stored"):
        fields[name] = fields[name] and Form(**fields[name])
    return LossOptions(**fields | {"groups": tuple(fields["groups"])})

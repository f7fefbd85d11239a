"""`register_experts`: fgc as an implementation of the experts in `transformers`. Dynamo traces this file."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .devices import why_no_kernels
from .experts_gate import gate_of
from .experts_layer import experts_layer
from .flex_arguments import settings_of

_ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_FLOATS = (*_ELEMENTS, torch.float32)
_why_no_kernels = torch.compiler.assume_constant_result(lambda device: why_no_kernels(device))


def _parameters(module: Any) -> dict[str, Tensor]:
    """The up and the down projection's weights, and then any biases."""
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    names += [f"{name}_bias" for name in names if module.has_bias]
    return {name: getattr(module, name) for name in names}


def _check_types(
    x: Tensor, index: Tensor, s: Tensor, parameters: Mapping[str, Tensor], is_cast: bool
) -> None:
    for name, each in (("top_k_index", index), ("top_k_weights", s), *parameters.items()):
        if each.device != x.device:
            raise TypeError(f"{name} needs to be on {x.device} as the hidden states are, got {each.device}")
    for name, each in parameters.items():
        if hasattr(each, "__tensor_flatten__"):
            raise TypeError(f"{name} needs to be a plain tensor, got {type(each).__name__}")
    for name, each in (("hidden_states", x), *parameters.items()):
        if each.dtype not in (_FLOATS if is_cast else _ELEMENTS) or not (is_cast or each.dtype == x.dtype):
            raise TypeError(
                "fgc's experts need hidden states and parameters that are all bfloat16 or all float16, "
                f"or autocast to one of those; {name} is {each.dtype}"
            )
    if index.dtype not in (torch.int32, torch.int64) or s.dtype not in _FLOATS:
        raise TypeError(
            f"top_k_index needs int32 or int64 and top_k_weights a float, got {index.dtype} and {s.dtype}"
        )


def _widths(x: Tensor, parameters: Mapping[str, Tensor], is_transposed: bool) -> tuple[int, int, int]:
    """Those of the tokens, and of the gate's input and result. Under Dynamo they become literal."""
    w1, w2, *_ = parameters.values()
    if w1.dim() != 3 or w2.dim() != 3:
        raise ValueError(f"the experts' weights need three axes, got {w1.dim()} and {w2.dim()}")
    sizes = (x.shape[1], w1.shape[2 if is_transposed else 1], w2.shape[1 if is_transposed else 2])
    hidden, width, inner = (operator.index(each) for each in sizes)
    matrices = [(hidden, width), (inner, hidden)] if is_transposed else [(width, hidden), (hidden, inner)]
    for (name, each), shape in zip(parameters.items(), [*matrices, (width,), (hidden,)], strict=False):
        if each.shape != (w1.shape[0], *shape):
            raise ValueError(f"{name} needs the shape {(w1.shape[0], *shape)}, got {tuple(each.shape)}")
    return hidden, width, inner


def _forward(module: Any, x: Tensor, index: Tensor, s: Tensor, fast_math: bool, interpreter: bool) -> Tensor:
    if x.dim() != 2 or index.dim() != 2 or index.shape != s.shape or index.shape[0] != x.shape[0]:
        raise ValueError(
            "hidden_states, top_k_index and top_k_weights need the shapes (T, D), (T, k) and (T, k), "
            f"got {tuple(x.shape)}, {tuple(index.shape)} and {tuple(s.shape)}"
        )
    parameters, is_cast = _parameters(module), torch.is_autocast_enabled(x.device.type)
    _check_types(x, index, s, parameters, is_cast)
    hidden, width, inner = _widths(x, parameters, module.is_transposed)
    if not interpreter and (objection := _why_no_kernels(x.device)):
        raise RuntimeError(f"{objection}; the kernel option 'interpreter' runs without one")
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    w1, w2, *biases = [each.to(dtype) for each in parameters.values()]
    b1, b2 = biases or (None, None)
    return experts_layer(
        *(x.to(dtype), index, s, w1, b1, w2, b2, x.dtype),
        *(_ELEMENTS[dtype], hidden, width, inner, operator.index(index.shape[1])),
        *(module.is_transposed, module.has_bias, gate_of(module, width, inner, x.device)),
        *(fast_math, interpreter),
    )


def register_experts(name: str = "fgc", *, kernel_options: Mapping[str, bool] | None = None) -> None:
    """Lets the models of `transformers` take `experts_implementation=name`.

    `kernel_options` may hold `fast_math` and `interpreter`.
    """
    if unknown := set(kernel_options or {}) - {"fast_math", "interpreter"}:
        raise ValueError(
            f"register_experts has no kernel option {min(unknown)!r}; it has fast_math and interpreter"
        )
    fast_math, _, interpreter, _ = settings_of(kernel_options or {})
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _forward(self, hidden_states, top_k_index, top_k_weights, fast_math, interpreter)

    ALL_EXPERTS_FUNCTIONS.register(name, forward)

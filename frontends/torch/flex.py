"""`flex_gemm`: a product and an epilogue that is written in PyTorch.

Dynamo finds the tensors that the epilogue captures, both under `torch.compile` and in an eager call.
"""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import private
from .differentiate import Fused
from .graphs import Unsupported
from .ops import Options
from .tracing import inputs_of
from .translate import located

_FLAGS = ("fast_math", "tuned", "autotune", "interpreter")
_RENAMED_FIELDS = {"is_dynamic_persistent": "dynamic", "swap_ab": "swap"}

_Settings = tuple[bool, bool, bool, tuple[tuple[str, Any], ...]]
"""`fast_math`, `tune`, `interpreter` and the schedule, as constants that Dynamo can hold."""


def _settings(options: Mapping[str, Any]) -> _Settings:
    for name, value in options.items():
        if name not in (*_FLAGS, "config", "backend"):
            raise ValueError(
                f"flex_gemm has no kernel option {name!r}; it has backend, config, {', '.join(_FLAGS)}"
            )
        if name in _FLAGS and not isinstance(value, bool):
            raise TypeError(f"the kernel option {name} needs True or False, got {value!r}")
    config = options.get("config") or {}
    if not isinstance(config, Mapping):
        raise TypeError(f"the kernel option config needs a dict, got {type(config).__name__}")
    schedule = tuple(
        (_RENAMED_FIELDS.get(name) or name, operator.index(value) if type(value) is int else value)
        for name, value in config.items()
    )
    tune = options.get("tuned", False) or options.get("autotune", False)
    return options.get("fast_math", False), tune, options.get("interpreter", False), schedule


def _fused(settings: _Settings, body: GraphModule, inputs: Sequence[Any]) -> Fused:
    differentiating = torch.is_grad_enabled()
    wanted = tuple(
        i for i, each in enumerate(inputs) if differentiating and getattr(each, "requires_grad", False)
    )
    known = body.meta.setdefault("fgc", {})
    if wanted not in known:
        fast_math, tune, interpreter, schedule = settings
        try:
            with private.apart():
                known[wanted] = Fused(body, wanted, Options(fast_math, tune, dict(schedule), interpreter))
        except Unsupported as fault:
            raise located(fault) from None
    return known[wanted]


def _wrap(settings: _Settings, body: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(body, GraphModule):
        raise RuntimeError("flex_gemm needs Dynamo to read its epilogue, but Dynamo is disabled")
    return lambda *inputs: _fused(settings, body, inputs)(*inputs)


def _captured(
    gemm_op: Callable[..., Any],
    gemm_args: Sequence[Any],
    gemm_kwargs: Mapping[str, Any],
    epilogue_fn: Callable[[torch.Tensor], Any],
    settings: _Settings,
) -> Any:
    return private.capture(
        functools.partial(_wrap, settings), lambda: epilogue_fn(gemm_op(*gemm_args, **gemm_kwargs))
    )


def _eager_backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Builds while Dynamo can still take guards, and calls the result directly."""
    for node, wrap, body in private.captures(graph):
        fused = _fused(wrap.args[0], body, [private.example_value(each) for each in inputs_of(body)])
        node.target, node.args = (lambda *values, fused=fused: fused(*values)), node.args[2:]
    graph.recompile()
    return graph.forward


_callers: dict[object, Callable[..., Any]] = {}


def _caller(*key: object) -> Callable[..., Any]:
    """Dynamo keeps its graphs with a function's code, so each use of `flex_gemm` gets a copy of the code."""
    if key not in _callers:
        code = _captured.__code__.replace(co_name=f"flex_gemm_{len(_callers)}")
        _callers[key] = private.compiled(types.FunctionType(code, _captured.__globals__), _eager_backend)
    return _callers[key]


def flex_gemm(
    gemm_op: Callable[..., Any],
    gemm_args: Sequence[Any],
    epilogue_fn: Callable[[torch.Tensor], Any],
    *,
    gemm_kwargs: Mapping[str, Any] | None = None,
    kernel_options: Mapping[str, Any] | None = None,
) -> Any:
    """`epilogue_fn(gemm_op(*gemm_args, **gemm_kwargs))`, fused, with gradients.

    `kernel_options` may hold `fast_math`, `tuned` or `autotune`, `config`, `backend` and `interpreter`.
    Raises CompileError, at the line that is at fault, for an epilogue that fgc cannot compute.
    """
    if not isinstance(gemm_args, (tuple, list)):
        raise TypeError(f"gemm_args needs a tuple of the product's arguments, got {type(gemm_args).__name__}")
    if gemm_op is torch.nn.functional.scaled_grouped_mm:  # pyright: ignore[reportAttributeAccessIssue]
        gemm_op = private.scaled_grouped_mm
    settings = _settings(kernel_options or {})
    call = gemm_op, gemm_args, gemm_kwargs or {}, epilogue_fn, settings
    if torch.compiler.is_dynamo_compiling():
        return _captured(*call)
    return _caller(gemm_op, getattr(epilogue_fn, "__code__", type(epilogue_fn)), repr(settings))(*call)

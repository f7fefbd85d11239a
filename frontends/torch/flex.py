"""`flex_gemm`: a matmul and an epilogue that is written in PyTorch.

Dynamo finds the tensors that the epilogue captures, both under `torch.compile` and in an eager call.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import private
from .differentiate import Fused
from .flex_arguments import Settings, gemm_call, settings_of
from .graphs import Unsupported
from .ops import Options
from .tracing import inputs_of
from .translate import located


def _fused(settings: Settings, body: GraphModule, inputs: Sequence[Any], is_traced: bool) -> Fused:
    differentiating = torch.is_grad_enabled()
    wanted = tuple(
        i for i, each in enumerate(inputs) if differentiating and getattr(each, "requires_grad", False)
    )
    known = body.meta.setdefault("fgc", {})
    if wanted not in known:
        fast_math, tune, interpreter, schedule = settings
        options = Options(fast_math, tune, dict(schedule), interpreter)
        try:
            with private.apart():
                known[wanted] = Fused(body, wanted, options, is_traced)
        except Unsupported as fault:
            raise located(fault) from None
    return known[wanted]


def _for_examples(wrap: Any, body: GraphModule, is_traced: bool) -> Fused:
    return _fused(wrap.args[0], body, [private.example_value(each) for each in inputs_of(body)], is_traced)


def _wrap(settings: Settings, body: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(body, GraphModule):
        raise RuntimeError("flex_gemm needs Dynamo to read its epilogue, but Dynamo is disabled")
    return lambda *inputs: _fused(settings, body, inputs, is_traced=True)(*inputs)


def _captured(
    gemm_op: Callable[..., Any],
    gemm_args: Sequence[Any],
    gemm_kwargs: Mapping[str, Any],
    epilogue_fn: Callable[[torch.Tensor], Any],
    settings: Settings,
) -> Any:
    return private.capture(
        functools.partial(_wrap, settings), lambda: epilogue_fn(gemm_op(*gemm_args, **gemm_kwargs))
    )


def _build_under_dynamo(context: Any) -> None:
    """A program may hold only for some sizes or numbers, and Dynamo must learn that while it takes guards.

    A backend such as "eager" first runs the graph when that is too late. An error is left for that run or
    the backend's trace to raise, since Dynamo would report it as a fault of its own.
    """
    with contextlib.suppress(Exception):
        _for_examples(*private.latest_capture(context), is_traced=True)


def _under_dynamo(*call: Any) -> Any:
    results = _captured(*call)
    private.while_tracing(_build_under_dynamo)
    private.while_tracing(private.share_floats)
    return results


def _eager_backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Builds while Dynamo can still take guards, and calls the result directly."""
    for node, wrap, body in private.captures(graph):
        fused = _for_examples(wrap, body, is_traced=False)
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


def _code_of(fn: Callable[..., Any]) -> object:
    """What stays the same when a closure or a partial function is made anew for each call."""
    return _code_of(fn.func) if isinstance(fn, functools.partial) else getattr(fn, "__code__", type(fn))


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
    settings = settings_of(kernel_options or {})
    call = *gemm_call(gemm_op, gemm_args, gemm_kwargs or {}), epilogue_fn, settings
    if torch.compiler.is_dynamo_compiling():
        return _under_dynamo(*call)
    if torch.compiler.is_exporting():
        return private.call_through_dynamo(_under_dynamo, *call)
    return _caller(getattr(gemm_op, "__code__", gemm_op), _code_of(epilogue_fn), repr(settings))(*call)

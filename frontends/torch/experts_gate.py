"""An experts module's gate, and its gradient, as `epi` functions.

Dynamo reads the gate, both under `torch.compile` and in an eager call. Its guards then notice a change to
anything that the gate uses, such as a limit or the activation.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg

from ...compiler import CompileError, print_ir
from . import private
from .differentiate import WithFloats
from .tracing import inputs_of, to_epi

_Reading = tuple[str, str]
"""The text of `@gate` and `@gate_gradient`, or else the reason that there is none."""

_EXAMPLE_ROWS = 7
_known: dict[str, _Reading] = {}
_latest: list[_Reading] = []


class _OnAnyRows(WithFloats):
    """Dynamo has made a number of the `h.shape[0]` in a reshape. This gives the symbolic size back."""

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in ("view", "reshape") and args[1:]:
            x, (first, *rest) = args[0], args[1] if isinstance(args[1], tuple | list) else args[1:]
            if x.dim() and first == _EXAMPLE_ROWS == private.example(x.shape[0]):
                args = x, (x.shape[0], *rest)
        return super().call_method(target, args, kwargs)


def _literals(body: GraphModule) -> list[Any]:
    """The numbers that the gate uses. Each gets a guard, so another value gets other programs."""
    numbers = []
    for node in inputs_of(body)[1:]:
        wrapped = private.python_float(node)
        number = private.example_value(node) if wrapped is None else wrapped
        if isinstance(number, Tensor):
            raise CompileError("fgc's experts take a gate that uses no tensor but its input")
        numbers.append(float(number) if isinstance(number, torch.SymFloat) else int(number))
    return numbers


def _translated(run: Callable[..., Any], numbers: list[Any], h: Tensor, a: Tensor) -> str:
    def gate(h: Tensor) -> Tensor:
        operator.index(h.shape[1])  # which makes the width a literal
        return run(h, *numbers)[0]

    def gate_gradient(h: Tensor, da: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            a = gate(h := h.detach().requires_grad_())
            (dh,) = torch.autograd.grad(a, h, da.view(a.shape))
        if not private.symbols(h.shape[0]):
            raise CompileError("fgc's experts take a gate that does not depend on the number of rows")
        return a.detach(), dh

    with private.apart(), private.no_autocast(), torch.inference_mode(False):
        return "\n".join(map(print_ir, [to_epi(gate, h), to_epi(gate_gradient, h, a)]))


def _calls(graph: Any) -> list[Any]:
    """What a graph does, without its names, which differ from layer to layer."""
    places = {node: f"%{place}" for place, node in enumerate(graph.graph.nodes)}
    own = (each for each in places if each.op != "placeholder")
    calls = [(each.target, map_arg((each.args, each.kwargs), places.__getitem__)) for each in own]
    return [*calls, *map(_calls, graph.children())]


def _translate_latest(context: Any) -> None:
    """Dynamo would report an error here as a fault of its own, so it is kept for the caller to raise."""
    body = private.latest_capture(context)[1]
    try:
        numbers = _literals(body)
        h, a = inputs_of(body)[0], body.graph.output_node().all_input_nodes[0]
        shapes = [tuple(map(int, private.example_value(each).shape)) for each in (h, a)]
        key = repr((shapes, numbers, _calls(body)))
        if key not in _known:
            with private.apart():
                examples = [torch.empty(each, dtype=torch.float32, device="meta") for each in shapes]
            run = _OnAnyRows(body).run
            try:
                _known[key] = _translated(run, numbers, *examples), ""
            except CompileError:  # autograd copies by strides where a view is changed in place
                _known[key] = _translated(torch.func.functionalize(run), numbers, *examples), ""
        _latest[:] = [_known[key]]
    except CompileError as fault:
        _latest[:] = [("", fault.message)]
    except RuntimeError as fault:
        _latest[:] = [("", f"PyTorch cannot trace it with its gradient: {str(fault).splitlines()[0]}")]


@torch.compiler.assume_constant_result
def _latest_reading() -> _Reading:
    return _latest[0]


def _as_it_is(body: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(body, GraphModule):
        raise RuntimeError("fgc's experts need Dynamo to read their gate, but Dynamo is disabled")
    return body


def _read(module: Any, width: int, inner: int, device: torch.device) -> _Reading:
    gate = module._apply_gate if module.has_gate else module.act_fn
    h = torch.empty(_EXAMPLE_ROWS, operator.index(width), dtype=torch.float32, device=device)
    # The clone makes `h` the graph's first input, and lets the gate work in place.
    a: Any = private.capture(_as_it_is, lambda: gate(h.clone()).float())
    if a.shape != (_EXAMPLE_ROWS, inner):
        return "", "the gate's result needs the width of the down projection's input"
    private.while_tracing(_translate_latest)
    private.while_tracing(private.share_floats)
    return _latest_reading()


@functools.cache
def _eager_reader() -> Callable[..., _Reading]:
    """Only its guards run: the graph has no results."""
    return private.compiled(_read, lambda graph, inputs: lambda *values: ())


def gate_of(module: torch.nn.Module, width: int, inner: int, device: torch.device) -> str:
    """Two functions of f32 matrices: `a = @gate(h)` and `a, dh = @gate_gradient(h, da)`.

    `h` has `width` columns, and `a` has `inner`. Raises CompileError.
    """
    if torch.compiler.is_dynamo_compiling():
        text, fault = _read(module, width, inner, device)
    elif torch.compiler.is_exporting():
        raise RuntimeError("fgc's experts need Dynamo to read their gate, so export them with strict=True")
    else:
        with private.apart():
            text, fault = _eager_reader()(module, width, inner, device)
    if fault:
        kind = RuntimeError if torch.compiler.is_dynamo_compiling() else CompileError  # which it cannot make
        raise kind(f"in the gate of {type(module).__name__}: {fault}")
    return text

"""Every use of PyTorch's private interfaces. Each works in 2.11 and in 2.13."""

import contextlib
import contextvars
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import sympy
import torch
import torch._dynamo
import torch.fx.traceback
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

Size = int | torch.SymInt

NEEDS_DATA = (DataDependentOutputException, GuardOnDataDependentSymNode)
"""What tracing raises where Python asks for a tensor's values."""

_AS_IF_EAGER = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
}
"""Dynamo's settings with which it assumes nothing about the next call, and never gives up."""
_WRITTEN_CASTS = ("aten::_to_copy", "aten::copy", "prims::convert_element_type")

# Dynamo in 2.11 does not know the operator behind `F.scaled_mm`.
torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # pyright: ignore[reportPrivateImportUsage]
# 2.11 would keep the first `s` of `lambda acc, s=s: ...` under `torch.compile`. This is 2.13's default.
torch._dynamo.config.skip_guards_on_constant_func_defaults = False


def scaled_grouped_mm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_recipe_a: Any,
    scale_b: torch.Tensor,
    scale_recipe_b: Any,
    *,
    offs: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """What Hopper has of `F.scaled_grouped_mm`, whose own operator cannot be traced."""
    by_row = torch.nn.functional.ScalingType.RowWise.value
    if scale_recipe_a.value != by_row or scale_recipe_b.value != by_row:
        raise ValueError("fgc's grouped matmuls take ScalingType.RowWise")
    return torch.ops.aten._scaled_grouped_mm(
        mat_a, mat_b, scale_a, scale_b, offs, out_dtype=output_dtype, use_fast_accum=use_fast_accum
    )


def expression(size: torch.SymInt) -> Any:
    """A symbolic size in SymPy."""
    return size.node.expr


def size_for(expr: Any, known: torch.SymInt) -> torch.SymInt:
    """The reverse of `expression`."""
    return known.node.shape_env.create_symintnode(expr, hint=None)


def settled(value: Any) -> Any:
    """A symbolic number that has no symbols left as a plain one, and anything else as it is."""
    if isinstance(value, torch.SymInt | torch.SymFloat) and not value.node.expr.free_symbols:
        return (int if isinstance(value, torch.SymInt) else float)(value.node.expr)
    return value


def floor_division(expr: Any) -> tuple[Any, Any] | None:
    return (expr.args[0], expr.args[1]) if isinstance(expr, FloorDiv) else None


def integer_operator(expr: Any) -> Callable[[Any, Any], Any] | None:
    """The function that combines an expression's operands, two at a time."""
    operators = {
        sympy.Add: operator.add,
        sympy.Mul: operator.mul,
        FloorDiv: operator.floordiv,
        (Mod, PythonMod): operator.mod,
        Max: torch.sym_max,
        Min: torch.sym_min,
    }
    return next((each for kind, each in operators.items() if isinstance(expr, kind)), None)


_assumed = contextvars.ContextVar[tuple[tuple[Any, int], ...]]("assumed", default=())


@contextlib.contextmanager
def assuming(values: Mapping[Any, int]) -> Iterator[None]:
    """Makes `example` take these values for some symbols. It adds no guard."""
    token = _assumed.set(tuple(values.items()))
    try:
        yield
    finally:
        _assumed.reset(token)


@functools.lru_cache(4096)
def _substituted(expr: Any, values: tuple[tuple[Any, int], ...]) -> Any:
    return expr.xreplace({symbol: sympy.Integer(value) for symbol, value in values})


def _in_this_call(expr: Any, known: torch.SymInt | torch.SymFloat) -> Any:
    env = known.node.shape_env
    return expr.xreplace(env.backed_var_to_val) if expr.free_symbols else expr


def example(size: Size | torch.SymFloat) -> int | None:
    """A size in the call that is being compiled, or None if it depends on data."""
    if isinstance(size, int):
        return size
    if not _assumed.get() or size.node.hint is None:
        return size.node.hint
    return type(size.node.hint)(_in_this_call(_substituted(size.node.expr, _assumed.get()), size))


def bounds(size: torch.SymInt) -> range:
    """The values that a size may have in this graph."""
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return range(int(max(found.lower, 0)), int(min(found.upper, sys.maxsize - 1)) + 1)


def most(size: Size) -> int:
    """The largest value that a size may have in this graph."""
    return size if isinstance(size, int) else bounds(size)[-1]


def allows(values: Mapping[Any, int], known: torch.SymInt) -> bool:
    """Whether the guards so far hold with these values for some symbols."""
    env = known.node.shape_env
    replaced = (env.replace(each.expr) for each in env.guards)
    guards = (each for each in replaced if each.free_symbols & values.keys())
    return all(
        _in_this_call(_substituted(each, tuple(values.items())), known) == sympy.true for each in guards
    )


def _holds(condition: Any, known: torch.SymInt) -> bool:
    """Whether a condition holds in this call. Calls for which the answer differs get a new graph."""
    sizes = known.node.shape_env
    return not any(map(sizes.is_unbacked_symint, condition.free_symbols)) and bool(
        sizes.evaluate_expr(condition)
    )


def is_known_to_divide(divisor: int, dividend: torch.SymInt) -> bool:
    """Whether the quotient is a multiple of one that a guard has made exact. It adds no guard."""
    exact = (each.args[0] / each.args[1] for each in dividend.node.shape_env.divisible)
    return any((dividend.node.expr / divisor / each).is_Integer for each in exact)


def divides(divisor: int, expr: Any, known: torch.SymInt) -> bool:
    return _holds(sympy.Eq(Mod(expr, divisor), 0), known)


def equal(a: Any, b: Any, known: torch.SymInt) -> bool:
    return _holds(sympy.Eq(a, b), known)


def symbols(value: Any) -> set[Any]:
    """Those in a symbolic number that have a value in this call. Anything else has none."""
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return set()
    return value.node.expr.free_symbols - set(free_unbacked_symbols(value))


def fix(size: torch.SymInt | torch.SymFloat, only: Any = None) -> None:
    """Replaces each symbol in a size, or only one, by its value in this call."""
    for symbol in symbols(size) if only is None else [only]:
        value = None if symbol.is_integer else float(_in_this_call(symbol, size))  # or it is truncated
        size.node.shape_env.evaluate_expr(symbol, value)


def follows_from_sizes(number: torch.SymFloat) -> bool:
    return all(each.is_integer for each in number.node.expr.free_symbols)


def python_float(placeholder: Node) -> torch.SymFloat | None:
    """Dynamo passes a Python float that has changed as a tensor, and reads it with `item`."""
    number = getattr(example_value(placeholder), "item_memo", None)
    is_only_read = all(each.target == "item" for each in placeholder.users)
    is_known = isinstance(number, torch.SymFloat) and not free_unbacked_symbols(number)
    return number if is_known and is_only_read else None


def schema(node: Node) -> Any:
    """That of the ATen operator which a node calls, or None."""
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def mutates(node: Node) -> bool:
    return (found := schema(node)) is not None and found.is_mutable


def is_written_cast(node: Node) -> bool:
    """Whether a cast is in the user's code, or only rounds the result of an op that was decomposed."""
    origin = node.meta.get("original_aten")
    return not isinstance(origin, torch._ops.OpOverload) or origin._schema.name in _WRITTEN_CASTS


def example_value(node: Node) -> Any:
    """The fake tensor or symbolic number that Dynamo found for a node."""
    return node.meta["example_value"]


def keep_input_strides(call: Node) -> None:
    """Makes Inductor give a custom op its inputs with the strides that the graph shows."""
    call.meta["eager_input_vals"] = torch.fx.map_arg((call.args, call.kwargs), lambda node: node.meta["val"])


def round_in_inductor(node: Node) -> None:
    """Makes Inductor round a pointwise node's operands and result to f16 or bf16, if they have that type."""
    node.meta["low_precision_pointwise_barrier"] = True


def call_directly(op: Any, implementation: Callable[..., Any]) -> None:
    """Makes Inductor's Python code skip the dispatcher, which takes as long as the rest of a call."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as codegen
    from torch._inductor.virtualized import V

    name = f"torch.ops.{op}"

    def write(node: Any, _: Any) -> None:
        node.python_kernel_name = f"{name}.implementation"  # code in Inductor's cache has this name too
        V.graph.wrapper_code.generate_fallback_kernel(node)

    op.implementation = implementation
    codegen.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = codegen.CustomCodegen(python=write)


def symbolic(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Fake tensors like these, each axis with a symbol of its own."""
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)
    shapes = [
        mode.from_tensor(torch.empty(each.shape, device="meta"), static_shapes=False).shape
        for each in tensors
    ]
    with mode:
        return [
            torch.empty(shape, dtype=each.dtype, device="cpu" if each.is_meta else each.device)
            for shape, each in zip(shapes, tensors, strict=True)
        ]


def fake_mode(values: Sequence[Any]) -> Any:
    return next(each.fake_mode for each in values if isinstance(each, FakeTensor))


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Hides what runs inside from any tracer that is at work, and from activation checkpointing."""
    with _disable_current_modes(), _disable_saved_tensors_hooks_during_tracing():
        yield


no_autocast = torch._C._DisableAutocast
empty_on_current_gpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # pyright: ignore[reportAttributeAccessIssue]
"""Takes a shape and strides, as tuples, and a type."""
empty_on_cpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # pyright: ignore[reportAttributeAccessIssue]
reinterpret: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # pyright: ignore[reportAttributeAccessIssue]
"""Takes a tensor, a shape and strides, and a further offset. Autograd does not take the result for a view."""
DispatchMode = TorchDispatchMode


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def decompositions(kept: Collection[str]) -> dict[Any, Any]:
    """Those of the norms and to the core ATen operators, but for the operators named."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    norms = ("_softmax", "native_layer_norm", "native_group_norm", "_fused_rms_norm", "linalg_vector_norm")
    table = {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, n) for n in norms])}
    return {
        op: rule for op, rule in table.items() if op.name().partition("::")[2].partition(".")[0] not in kept
    }


def trace(
    fn: Callable[..., Any], fakes: Sequence[Any], table: Mapping[Any, Any] | None = None
) -> GraphModule:
    """The ATen graph of a function of fake tensors."""
    with fake_mode(fakes), enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        return make_fx(lambda *args: fn(*args), table)(*fakes)


def set_source(stack_trace: str) -> None:
    """Gives this stack trace to the nodes that `trace` makes next."""
    torch.fx.traceback.set_stack_trace([stack_trace])


capture = dynamo_bypassing_wrapper
"""`capture(wrap, body)` under Dynamo is `wrap(graph)(*values)`, where `values` are all that `body` uses."""


def captures(graph: GraphModule) -> Iterator[tuple[Node, Any, GraphModule]]:
    """Each call of `capture` in a graph from Dynamo, with its `wrap` and its graph."""
    for node in graph.graph.find_nodes(op="call_function", target=capture):
        key, body = node.args[:2]
        inner = getattr(graph, body.target)
        yield node, inner.meta[key], inner


while_tracing = comptime
"""`while_tracing(fn)` makes Dynamo call `fn(context)` as it passes, and leaves nothing in the graph."""


def _output_graph(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def share_floats(context: Any) -> None:
    """Lets what follows a `capture` use the Python floats that were first read inside it.

    Before 2.16, Dynamo would refer to the `item` node in the captured graph, and fail.
    """
    output = _output_graph(context)
    for source, variable in output.variable_tracker_cache.items():
        if type(variable) is SymNodeVariable and variable.proxy.tracer is not output.root_tracer:
            tensor = output.unspec_variable_map.get(source.name)
            if tensor is not None and variable.proxy.node.target == "item":
                variable.proxy = output.root_tracer.create_proxy("call_method", "item", (tensor.proxy,), {})
                variable.proxy.node.meta["example_value"] = variable.sym_num


def latest_capture(context: Any) -> tuple[Any, GraphModule]:
    """The `wrap` and the graph of the call of `capture` that Dynamo has just traced."""
    output = _output_graph(context)
    key, body = output.graph.find_nodes(op="call_function", target=capture)[-1].args[:2]
    inner = output.nn_modules[body.target]
    return inner.meta[key], inner


def compiled(fn: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as one graph for any number of different calls, with the backend's errors as they were."""
    optimised = torch.compile(fn, backend=backend, fullgraph=True)
    configure = torch._dynamo.config._make_closure_patcher(**_AS_IF_EAGER)

    def call(*args: Any) -> Any:
        restore = configure()
        try:
            return optimised(*args)
        except BackendCompilerFailed as failure:
            raise failure.inner_exception from None
        finally:
            restore()

    return call


def call_through_dynamo(fn: Callable[..., Any], *args: Any) -> Any:
    """For a non-strict export: Dynamo reads `fn`, and the export traces the graph that it makes."""
    from torch._higher_order_ops.utils import setup_compilation_env

    with setup_compilation_env() as backend, torch._dynamo.config.patch(_AS_IF_EAGER):
        return torch.compile(fn, backend=backend, fullgraph=True)(*args)


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def is_inductor_deterministic() -> bool:
    """Whether Inductor has been told that timings must not choose among kernels that round differently."""
    from torch._inductor import config

    return config.deterministic


def inductor_version() -> str:
    """What decides the speed of Inductor's code, apart from the graph and the GPU."""
    from torch._inductor import config

    tuning = config.max_autotune, config.max_autotune_gemm, config.coordinate_descent_tuning
    return f"{torch.__version__} {torch.version.cuda} {tuning}"


def spin(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def standalone(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Inductor's code for an ATen graph, with the current settings but for passes and CUDA graphs."""
    from torch._inductor.compile_fx import compile_fx

    patches = {"triton.cudagraphs": False, "joint_custom_pre_pass": None, "freezing": False}
    return compile_fx(graph, inputs, config_patches=patches)  # pyright: ignore[reportReturnType]


def generate(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Inductor's code for an ATen graph."""
    from torch._inductor.compile_fx import compile_fx_inner

    return compile_fx_inner(graph, inputs, **options)


class Keeper(Protocol):
    """Keeps what a rewrite returns, for when AOTAutograd's cache has the graph and the rewrite is skipped."""

    key: str
    """It changes with all that the rewrite depends on."""

    def keep(self, graph_key: str, notes: Any) -> None: ...

    def restore(self, graph_keys: Iterable[str]) -> bool: ...


def _cached_graph_keys(compiled: Any) -> list[str] | None:
    """For what came from AOTAutograd's cache: the keys of its graphs in Inductor's, if it names them."""
    entry = compiled.serialize() if getattr(compiled, "serialize", None) else None
    graphs = [each for name in ("compiled_fw", "compiled_bw") if (each := getattr(entry, name, None))]
    found = [getattr(each, "fx_graph_cache_info", None) for each in graphs]
    return [each[0] for each in found if each] if found and all(found) else None


def inductor(
    graph: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    prepare: Callable[[Graph], None],
    rewrite: Callable[[GraphModule, str], Any],
    name: str | None,
    keeper: Keeper | None = None,
) -> Any:
    """Compiles a graph from Dynamo as Inductor does, with two more passes.

    `prepare` sees the joint graph before Inductor's passes. `rewrite` sees the "forward", "backward" or
    "inference" graph before code is generated. Inductor's cache is keyed on what `rewrite` leaves.
    AOTAutograd's cache is keyed on the graph from Dynamo and on `keeper`, and is off without one.
    """
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    earlier = settings.get("joint_custom_pre_pass", config.joint_custom_pre_pass) or []
    earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier]
    identities = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in earlier]
    rewritten = []

    class Prepare(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            for each in (*earlier, prepare):
                each(graph)

        def uuid(self) -> str:  # the number changes with the notes that `prepare` leaves for Inductor
            return f"fgc 2 {keeper and keeper.key} {identities}"

    def inner(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        training = "backward" if options.get("is_backward") else "forward"
        rewritten.append(notes := rewrite(graph, "inference" if options.get("is_inference") else training))
        code = generate(graph, inputs, **options)
        if keeper and (graph_key := getattr(code, "_fx_graph_cache_key", None)):
            keeper.keep(graph_key, notes)
        return code

    def compiled() -> Any:
        patches = {**settings, "joint_custom_pre_pass": Prepare()}
        named: dict[str, Any] = {} if name is None else {"compile_region_name": name}  # 2.11 has no names
        return compile_fx(graph, inputs, inner_compile=inner, config_patches=patches, **named)

    if keeper and all(identities):
        result = compiled()
        if rewritten or ((keys := _cached_graph_keys(result)) and keeper.restore(keys)):
            return result
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compiled()

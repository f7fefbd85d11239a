"""A function with a matmul in it, as a program for its results and a graph for its gradients."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Interpreter, Node

from ...backends.variant import Variant
from ...compiler.driver.choice import program_on
from ...compiler.driver.program import Program
from . import ops, private
from .aten_matmuls import operands
from .call import Kind, kind_of
from .devices import HOPPER, capability_of, why_no_kernels
from .fusing import fused_decision, listed
from .graphs import (
    Unsupported,
    ancestors,
    aten,
    count,
    descendants,
    extract,
    is_tensor,
    nbytes,
    take_sizes_from_inputs,
    tensors,
    val,
)
from .regions import comparisons_with, viewed
from .reporting import record
from .specialising import specialised
from .tracing import decomposed, functional, inputs_of, outputs_of
from .translate import as_region

_FORWARD = "fgc_forward_matmul"


def _matmuls(nodes: Iterable[Node]) -> list[Node]:
    return sorted(each for each in nodes if kind_of(each) is Kind.MATMUL)


def _fused(
    graph: GraphModule, matmuls: list[Node], options: ops.Options, wholly: bool, is_traced: bool
) -> GraphModule:
    """Makes one program of these matmuls and what follows from them: all of it, or as much as can be.

    PyTorch keeps what prepares an operand, and what fgc cannot compute that does not follow from them.
    """
    take_sizes_from_inputs(graph.graph)
    computed = [each for each in graph.graph.nodes if each.op == "call_function" and tensors(each)]
    follows = descendants(matmuls).intersection(computed)
    left = {each for matmul in matmuls for each in operands(matmul)} - follows
    left |= set(_matmuls(computed)) - set(matmuls)
    while True:
        chain = follows - descendants(left & follows)
        outputs = {viewed(each) for each in chain if not chain.issuperset(each.users)}
        needed = ancestors(outputs, lambda each: each in left or not tensors(each)) - left
        nodes = [each for each in computed if each in needed]
        try:
            required = follows if wholly else ()
            translation = as_region(nodes, sorted(outputs), required=required, floats_on_device=is_traced)
            break
        except Unsupported as fault:
            if fault.node is None or fault.node in matmuls or (wholly and fault.node in follows):
                raise
            left.add(fault.node)
    device = val(matmuls[0]).device
    if options.schedule or not options.interpreter:  # here, an error still points at the Python source
        capability = HOPPER if options.interpreter else capability_of(device)
        program_on(capability, Program(translation.module, schedule=options.schedule), None).lower(Variant())
    encoded = ops.encode(translation, options)
    epilogue = [each for each in nodes if kind_of(each) not in (Kind.VIEW, Kind.MATMUL)]
    label = "flex_gemm" if wholly else "flex_gemm's backward"
    decision = fused_decision(label, matmuls, listed(epilogue) or "no epilogue", translation)
    ops.replace(nodes, sorted(outputs), translation, encoded)
    record(decision)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    ops.build_all([(encoded, translation.sizes, device)])
    return graph


def _forward(graph: GraphModule, options: ops.Options, is_traced: bool) -> GraphModule:
    graph = decomposed(graph)
    matmuls = _matmuls(graph.graph.nodes)
    if not matmuls:
        raise Unsupported("no result of the epilogue depends on a matmul")
    if not options.interpreter and (objection := why_no_kernels(val(matmuls[0]).device)):
        raise Unsupported(f"{objection}; the kernel option 'interpreter' runs without one", matmuls[0])
    return _fused(graph, matmuls, options, wholly=True, is_traced=is_traced)


def _needed(gradients: list[Node], is_saved: Callable[[Node], bool]) -> list[Node]:
    """A maximum whose place is looked for is taken again, as rounding may have changed what it came from."""

    def is_kept(node: Node) -> bool:
        return (
            is_tensor(node)
            and kind_of(node) is not Kind.VIEW
            and is_saved(node)
            and not comparisons_with(node)
        )

    return sorted(filter(is_kept, ancestors(gradients, is_kept)))


def _saved(results: list[Node], gradients: list[Node], recompute: bool) -> list[Node]:
    """The values that the forward pass keeps for the backward pass."""
    forward = ancestors(results)
    matmuls = _matmuls(forward)
    epilogue = descendants(matmuls) & forward
    drawn = {
        each for each in forward if torch.Tag.nondeterministic_seeded in getattr(each.target, "tags", ())
    }
    drawn |= {user for each in drawn if not is_tensor(each) for user in each.users}
    free = drawn | {viewed(each) for each in results}
    if recompute:
        return _needed(
            gradients, lambda each: each in free or (each in epilogue and _is_small(each, matmuls))
        )
    as_autograd = _needed(gradients, lambda each: each in free or each in epilogue)
    if sum(nbytes(each) for each in as_autograd if each not in free) <= 1.25 * sum(map(nbytes, matmuls)):
        return as_autograd
    return _needed(gradients, lambda each: each in free or each in matmuls)


def _is_small(node: Node, matmuls: list[Node]) -> bool:
    return count(node) * 8 < count(matmuls[0])


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: Any = None, *rest: Any, **named: Any) -> torch.Tensor:
    """PyTorch's grouped GEMM, with zeros where no group covers the result: it leaves that uninitialised."""
    result = aten._grouped_mm.default(a, b, offs, *rest, **named)
    if offs is None:
        return result
    if a.dim() == b.dim():  # groups of K, of which some may be empty
        return result.masked_fill_((offs <= F.pad(offs[:-1], (1, 0)))[:, None, None], 0)
    axis = int(a.dim() > b.dim())
    beyond = torch.arange(result.shape[axis], device=offs.device) >= offs[-1:]
    return result.masked_fill_(beyond.unsqueeze(1 - axis), 0)


class WithFloats(Interpreter):
    """Runs a graph from Dynamo on Python floats, in place of the tensors that it wraps them in."""

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_number = target == "item" and isinstance(args[0], float | torch.SymFloat)
        return args[0] if is_number else super().call_method(target, args, kwargs)


class Fused:
    """Runs a graph from Dynamo. `wanted` has the positions of the inputs that need gradients.

    `is_traced` says that the calls will become part of a graph of `torch.compile`.
    """

    def __init__(
        self, body: GraphModule, wanted: Sequence[int], options: ops.Options, is_traced: bool = False
    ) -> None:
        """Raises Unsupported."""
        self.wanted, self.differentiable, self.is_traced = wanted, list[int](), is_traced
        floats = [private.python_float(each) for each in inputs_of(body)]
        self.floats = {i for i, each in enumerate(floats) if each is not None}
        examples = [
            floats[i] if i in self.floats else private.example_value(each)
            for i, each in enumerate(inputs_of(body))
        ]
        specialised(lambda given: self._build(body, given, options), examples)

    def _build(self, body: GraphModule, examples: list[Any], options: ops.Options) -> None:
        fakes = [
            each.detach().requires_grad_(i in self.wanted) if isinstance(each, torch.Tensor) else each
            for i, each in enumerate(examples)
        ]

        def run(*inputs: Any) -> tuple[Any, ...]:
            results = tuple(WithFloats(body).run(*inputs))
            self.differentiable = [
                i for i, each in enumerate(results) if getattr(each, "requires_grad", False)
            ]
            return results

        with torch.set_grad_enabled(bool(self.wanted)):
            forward = functional(run, fakes)
        self.result_count = len(outputs_of(forward))
        self.backward: GraphModule | str = ""
        if self.differentiable:
            try:
                forward, self.backward = self._split(forward, run, fakes, options)
            except NotImplementedError as fault:
                self.backward = str(fault)
        self.forward = _forward(forward, options, self.is_traced)

    def _split(
        self, forward: GraphModule, run: Callable[..., Any], fakes: list[Any], options: ops.Options
    ) -> tuple[GraphModule, GraphModule]:
        """The backward graph takes the inputs, the saved values, and the gradients of the results."""

        def both(*values: Any) -> tuple[Any, ...]:
            results = run(*values[: len(fakes)])
            outputs, inputs = [results[i] for i in self.differentiable], [values[i] for i in self.wanted]
            with private.no_autocast(), torch.autograd.set_multithreading_enabled(False):
                return *results, *torch.autograd.grad(
                    outputs, inputs, values[len(fakes) :], allow_unused=True
                )

        given = [val(outputs_of(forward)[i]) for i in self.differentiable]
        with torch.enable_grad():
            joint = functional(both, [*fakes, *(each.detach().new_empty(each.shape) for each in given)])
        matmuls = _matmuls(forward.graph.nodes)
        recompute = bool(matmuls) and all(
            _is_small(each, matmuls) for each in outputs_of(forward) if is_tensor(each)
        )
        joint = decomposed(joint) if recompute else joint
        take_sizes_from_inputs(joint.graph)
        inputs, outputs = inputs_of(joint), outputs_of(joint)
        results, gradients = outputs[: self.result_count], outputs[self.result_count :]
        result_nodes, gradient_nodes = (
            [n for n in each if isinstance(n, Node)] for each in (results, gradients)
        )
        saved = [each for each in _saved(result_nodes, gradient_nodes, recompute) if each not in inputs]
        for matmul in _matmuls(ancestors(result_nodes)):
            matmul.meta[_FORWARD] = True
        backward = extract(joint, [*inputs[: len(fakes)], *saved, *inputs[len(fakes) :]], gradients)
        if again := [each for each in backward.graph.nodes if each.meta.get(_FORWARD)]:
            backward = _fused(backward, again, options, wholly=False, is_traced=self.is_traced)
        for node in backward.graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
            node.target = _grouped_mm
        backward.recompile()
        return extract(joint, inputs[: len(fakes)], [*results, *saved]), backward

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if self.floats:
            inputs = tuple(each.item() if i in self.floats else each for i, each in enumerate(inputs))
        return _Differentiable.apply(self, *inputs) if self.differentiable else self.forward(*inputs)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, *inputs: Any) -> tuple[Any, ...]:
        values = fused.forward(*inputs)
        results, kept = values[: fused.result_count], [*inputs, *values[fused.result_count :]]
        used = (
            []
            if isinstance(fused.backward, str)
            else [bool(each.users) for each in inputs_of(fused.backward)]
        )
        kept = [each if is_used else None for each, is_used in zip(kept, used, strict=False)]
        ctx.fused, ctx.input_count = fused, len(inputs)
        ctx.numbers = [None if isinstance(each, torch.Tensor) else each for each in kept]
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in kept))
        others = (each for i, each in enumerate(results) if i not in fused.differentiable)
        ctx.mark_non_differentiable(*(each for each in others if isinstance(each, torch.Tensor)))
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        fused: Fused = ctx.fused
        if isinstance(fused.backward, str):
            raise NotImplementedError(fused.backward)
        kept = [
            number if each is None else each
            for each, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        with private.no_autocast():
            found = fused.backward(*kept, *(given[i].contiguous() for i in fused.differentiable))
        gradients = dict(zip(fused.wanted, found, strict=True))
        return None, *map(gradients.get, range(ctx.input_count))

"""Timing a fusion against what Inductor would run in its place.

Inductor would fuse an epilogue with its neighbours, as it does a residual's add with the next norm. Both
forms therefore have those neighbours too, and both go through Inductor.
"""

import contextvars
import functools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compiler import CompileError
from . import ops, private, timing, verdicts
from .aten_matmuls import operands
from .call import Kind, kind_of
from .devices import made_current
from .graphs import Unsupported, is_tensor, name_of, tensors, val
from .regions import Region, Search, is_light, is_stored
from .tokens import Values
from .translate import Translation
from .trial_inputs import Inputs, indices
from .verdicts import Verdict

_DEEPEST_PRODUCER = 4
_NUMBERS = torch.SymInt | torch.SymFloat


class Untimed(Exception):
    """Why a fusion could not be timed. `passes` says that another attempt may succeed."""

    def __init__(self, message: str, passes: bool) -> None:
        super().__init__(message)
        self.passes = passes


def _is_neighbour(node: Node) -> bool:
    return is_light(node) and bool(tensors(node)) and not any(indices(node))


def _producers(region: Region) -> set[Node]:
    """What Inductor would compute on the way, where the kernel needs it in memory."""
    found = set[Node]()

    def visit(node: Node, depth: int, is_padded: bool = False) -> None:
        if node in region.chain or not (_is_neighbour(node) and is_tensor(node)):
            return
        # Seeds and positions stay inputs, so that they get valid values.
        is_integer = not (val(node).dtype.is_floating_point or val(node).dtype == torch.bool)
        if is_integer or name_of(node) == "getitem":
            return
        is_view = kind_of(node) is Kind.VIEW
        if is_view or (depth and (is_padded or region.matmuls[0] < node or not is_stored(node))):
            found.add(node)
            for each in node.all_input_nodes:
                visit(each, depth - (not is_view), is_padded and is_view)

    for node in (*region.inputs, *region.padded):
        visit(node, _DEEPEST_PRODUCER, node in region.padded)
    return found


def _consumers(region: Region) -> set[Node]:
    """The light nodes that follow, as far as the first that needs a later heavy one."""
    search, reached, ends = Search(region.matmuls[0], ()), set(region.chain), set[Node]()
    waiting = {user for each in region.chain for user in each.users}
    while waiting:
        waiting.remove(node := min(waiting))
        if node in reached or not _is_neighbour(node):
            continue
        if all(each in reached or search.is_ready(each) for each in node.all_input_nodes):
            reached.add(node)
            waiting.update(node.users)
        elif is_tensor(node):
            ends.add(node)
    return reached | ends


def _copied(region: Region) -> tuple[Graph, dict[Node, Node]]:
    """The region and its neighbours as a graph of their own, and each node's copy."""
    following = _consumers(region)
    nodes = sorted(following | region.sides | region.prologue | _producers(region))
    inside, graph = set(nodes), Graph()
    sizes = (n for n in nodes[0].graph.find_nodes(op="placeholder") if isinstance(val(n), torch.SymInt))
    needed = (each for node in nodes for each in node.all_input_nodes if each not in inside)
    copies: dict[Node, Node] = {}
    for node in dict.fromkeys([*sizes, *needed]):
        if not isinstance(val(node), torch.Tensor | _NUMBERS | int | float):
            raise Unsupported(f"it takes {node.name}, which is neither a tensor nor a number")
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = val(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = (
        each
        for each in nodes
        if is_tensor(each)
        and not inside.issuperset(each.users)
        and (each in following or (kind_of(each) is not Kind.VIEW and is_stored(each)))
    )
    graph.output(tuple(copies[each] for each in results))
    return graph, copies


def _fused_form(region: Region, translation: Translation, encoded: str) -> Graph:
    graph, copies = _copied(region)

    def mapped(given: Sequence[Any]) -> list[Any]:
        return [copies[each] if isinstance(each, Node) else each for each in given]

    own = {name: mapped(getattr(translation, name)) for name in ("tensors", "integers", "floats")}
    padded = mapped(region.padded)
    ops.replace(mapped(region.nodes), mapped(region.outputs), replace(translation, **own), encoded, padded)
    return graph


def _static(graph: Graph) -> GraphModule:
    """With numbers for all that is symbolic, and names that are the same in every layer."""
    result, copies = Graph(), dict[Node, Any]()
    for node in graph.nodes:
        if isinstance(val(node), int | float):
            copies[node] = val(node)
        elif isinstance(val(node), _NUMBERS):
            copies[node] = private.example(val(node))
            if copies[node] is None:
                raise Unsupported("it takes a number that depends on data")
        else:
            name = f"v{len(result.nodes)}"
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = name if node.op == "placeholder" else node.target
            copies[node] = result.create_node(node.op, target, args, kwargs, name)  # pyright: ignore[reportArgumentType]
    return GraphModule(torch.nn.Module(), result)


class Trial:
    """Raises Untimed."""

    def __init__(
        self, region: Region, translation: Translation, encoded: str, spread: Sequence[Values]
    ) -> None:
        self._device, self._spread = val(operands(region.matmuls[0])[0]).device, spread
        self._forms, layouts = list[list[GraphModule]](), []
        try:
            graphs = _fused_form(region, translation, encoded), _copied(region)[0]
            self._inputs = Inputs(graphs[1])
            for values in spread:
                with private.assuming(values):
                    self._forms.append([_static(each) for each in graphs])
                    layouts.append(self._inputs.layouts())
        except Unsupported as fault:
            raise Untimed(str(fault), passes=False) from None
        code = "".join(each.code for pair in self._forms for each in pair)
        self._key = re.sub(r", index=\d+\)", ")", code), layouts  # ranks differ in their device's number

    def verdict(self, gpu: str) -> Verdict:
        """From the cache, or else timed now. Raises Untimed, or CompileError if this GPU lacks the kernel."""
        key = ascii((gpu, ops.fingerprint(), private.inductor_version(), self._key))
        if known := verdicts.read(key):
            return known
        if timing.is_capturing(self._device):
            raise Untimed("a CUDA graph is being captured", passes=True)
        # A new thread has none of the tracers, modes and streams of the compilation that is under way.
        with ThreadPoolExecutor(1) as thread:
            timed = thread.submit(contextvars.copy_context().run, self._timed)
        try:
            return verdicts.publish(key, timed.result(), gpu)
        except CompileError:
            raise
        except torch.OutOfMemoryError:
            raise Untimed("the GPU has too little free memory", passes=True) from None
        except Exception as fault:  # the model may well compile where this part of it does not
            first_line = str(fault).strip().partition("\n")[0]
            raise Untimed(f"timing raised {type(fault).__name__}: {first_line}", passes=True) from None

    def _timed(self) -> Verdict:
        times = []
        with made_current(self._device), torch.no_grad():
            for values, forms in zip(self._spread, self._forms, strict=True):
                with private.assuming(values):
                    inputs = self._inputs.made()
                calls = [functools.partial(private.standalone(each, inputs), *inputs) for each in forms]
                times.append(timing.microseconds(calls, self._device))
                del inputs, calls
        fused, unfused = zip(*times, strict=True)
        return Verdict(fused, unfused)

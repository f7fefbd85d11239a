"""The custom op `fgc::run`, which runs a program, and its place in a graph.

The op's first argument holds the whole program with its options. A graph that calls it therefore means
the same in any process, which Inductor's caches need.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ...compiler import compile, interpret, parse, print_ir
from ...compiler.storage import from_storage
from ...compiler.syntax.parser import epi_function
from ...dialects.core.dims import Dim, bindings
from ...dialects.core.types import Element, stored_shape, type_of
from ...dialects.reference import types as numpy_types
from ...runtime import Kernel
from . import private
from .call import PACKED, Kind, kind_of
from .conversions import DTYPES, element_for
from .devices import made_current
from .graphs import add_call, aten, hoist, inverse, memory_order, size_before, val
from .translate import Translation, scalar_dtype

_VERSION = 1
_SHAPES_KEPT = 1024

Wanted = tuple[str, Mapping[str, int], torch.device]
"""An encoded program, with the sizes and the device to build it for."""


@dataclass(frozen=True)
class Options:
    """`compile`'s options, and whether the interpreter runs the program instead."""

    fast_math: bool = False
    tune: bool = False
    schedule: Mapping[str, Any] = field(default_factory=dict)
    interpreter: bool = False


def _evaluate(dim: Dim, sizes: Mapping[str, Any]) -> Any:
    """`Dim.evaluate` for sizes that may be symbolic. The kernel checks that quotients are exact."""
    coefficient = dim.factored()[0]
    atoms = dim.atom_values(
        lambda each: _evaluate(each, sizes), sizes.__getitem__, lambda a, b: (a + b - 1) // b
    )
    return coefficient.numerator * atoms // coefficient.denominator


def to_numpy(tensor: torch.Tensor) -> Any:
    raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if tensor.dtype == PACKED:
        return from_storage(raw.numpy().reshape(tuple(tensor.shape)), Element.f4E2M1FN)
    return raw.numpy().view(numpy_types.DTYPES[element_for(tensor.dtype)]).reshape(tuple(tensor.shape))


class FusedProgram:
    def __init__(self, encoded: str) -> None:
        fields = json.loads(encoded)
        if fields["version"] != _VERSION:
            raise ValueError(f"fgc::run reads programs of version {_VERSION}, got {fields['version']!r}")
        self.encoded, self.text = encoded, fields["epi"]
        self.options = Options(**fields["options"])
        self._module = parse(self.text)
        function = epi_function(self._module, None)
        shapes = [stored_shape(each.element, each.shape) for each in map(type_of, function.body.args)]
        self._bindings = list(bindings(shapes).values())
        self._results = [type_of(each) for each in function.returned]
        self._known_layouts = functools.lru_cache(_SHAPES_KEPT)(self._layouts)
        self._kernel: Kernel | None = None

    def _extents(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [tensors[each.argument].shape[each.axis] for each in self._bindings]

    def _sizes(self, extents: Sequence[Any]) -> dict[str, Any]:
        bound = zip(self._bindings, extents, strict=True)
        return {each.name: extent * each.scale.denominator // each.scale.numerator for each, extent in bound}

    def _layouts(self, *extents: Any) -> list[tuple[list[Any], torch.dtype]]:
        sizes = self._sizes(extents)
        return [
            ([_evaluate(dim, sizes) for dim in each.shape], DTYPES[each.element]) for each in self._results
        ]

    def empty_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        layouts = self._layouts(*self._extents(tensors))
        return [torch.empty(shape, dtype=dtype, device=tensors[0].device) for shape, dtype in layouts]

    def build(self, sizes: Mapping[str, int], device: torch.device) -> Kernel:
        """The kernel, with the variant for these sizes on this device. Tuning waits for the first call."""
        if self._kernel is None:
            options = self.options
            with made_current(device):
                self._kernel = compile(
                    self._module,
                    fast_math=options.fast_math,
                    shapes=[] if options.tune else [sizes],
                    schedule=options.schedule,
                    tune=options.tune,
                )
        return self._kernel

    def __call__(self, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
        extents, device = self._extents(tensors), tensors[0].device
        layouts = self._known_layouts(*extents)
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
        if self.options.interpreter:
            arrays = interpret(self._module, *map(to_numpy, tensors), *numbers)
            for result, array in zip(results, arrays if len(results) > 1 else [arrays], strict=True):
                raw = np.array(array, order="C").reshape(-1).view(np.uint8)
                result.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
            return results
        if torch.is_grad_enabled():
            tensors = [each.detach() for each in tensors]
        kernel = self._kernel or self.build(self._sizes(extents), device)
        kernel(*tensors, *numbers, out=results)
        return results


program = functools.cache(FusedProgram)


def _run(encoded: str, tensors: list[Any], integers: list[int], floats: list[float]) -> list[torch.Tensor]:
    return program(encoded)(tensors, integers + floats)


def _fake(encoded: str, tensors: list[Any], integers: list[Any], floats: list[Any]) -> list[torch.Tensor]:
    return program(encoded).empty_results(tensors)


# The op has no derivative of its own: graphs are differentiated before their regions become calls of it.
_LIBRARY = torch.library.Library("fgc", "DEF")
_LIBRARY.define(
    "run(str program, Tensor[] tensors, SymInt[] integers, Scalar[] floats) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("run", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fgc::run", _fake, lib=_LIBRARY)
run: Callable[..., list[torch.Tensor]] = torch.ops.fgc.run.default
private.call_directly(run, _run)


def encode(translation: Translation, options: Options) -> str:
    return json.dumps({"version": _VERSION, "epi": print_ir(translation.module), "options": asdict(options)})


def build_all(wanted: Iterable[Wanted]) -> None:
    """Most of a build happens in other processes, so threads overlap them."""
    uses = {program(encoded): (sizes, device) for encoded, sizes, device in wanted}
    native = [each for each in uses if not each.options.interpreter]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.build(*uses[each]), native))


def _permuted(before: Node, node: Node, order: Sequence[int]) -> Node:
    return node if list(order) == sorted(order) else add_call(before, aten.permute.default, node, list(order))


def _as_argument(matmul: Node, node: Node) -> Node:
    """A tensor in the order of memory. A scalar gets to the device by a `mul`, as a copy would wait."""
    value, device = val(node), val(matmul).device
    if isinstance(value, torch.Tensor) and value.dim():
        return _permuted(matmul, node, memory_order(value))
    dtype = scalar_dtype(value)
    if isinstance(value, torch.Tensor):
        if value.dtype != dtype:
            node = add_call(matmul, torch.ops.prims.convert_element_type.default, node, dtype)
        if value.device == device:
            return node
    one = add_call(matmul, aten.full.default, [], 1, dtype=dtype, device=device)
    return add_call(matmul, aten.mul.Tensor, one, node)


def replace(nodes: Sequence[Node], outputs: Sequence[Node], translation: Translation, encoded: str) -> None:
    """Puts one call in place of `nodes`, of which those with other users stay. Raises Unsupported."""
    anchor = next(each for each in nodes if kind_of(each) is Kind.MATMUL)
    graph, previous = anchor.graph, anchor.prev
    sizes = [size_before(anchor, each) for each in translation.unbound]
    integers = [
        each if isinstance(each, Node) else size_before(anchor, each) for each in translation.integers
    ]
    tensors = [_as_argument(anchor, each) for each in translation.tensors]
    if sizes:
        like = {"dtype": torch.int8, "device": val(anchor).device}
        tensors.append(add_call(anchor, aten.empty.memory_format, [*sizes, 0], **like))
    call = add_call(anchor, run, encoded, tensors, integers, translation.floats)
    private.keep_input_strides(call)
    hoist(previous.next, call)
    results = [add_call(anchor, operator.getitem, call, i) for i in range(len(outputs))]
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(_permuted(anchor, new, inverse(memory_order(val(old)))))
    for node in reversed(nodes):
        if not node.users:
            graph.erase_node(node)

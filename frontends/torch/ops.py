"""The custom op `fgc::run`, which runs a program, and its place in a graph.

The op's first argument holds the whole program with its options. A graph that calls it therefore means
the same in any process, which Inductor's caches need.
"""

import functools
import hashlib
import json
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from xdsl.dialects.builtin import ModuleOp

from ...compiler import compile, interpret, parse, print_ir
from ...compiler.driver.libraries import job_count
from ...compiler.driver.program import Program, toolchain
from ...compiler.driver.shortlist import MOST_VARIANTS, Shortlists
from ...compiler.storage import from_storage
from ...compiler.syntax.parser import epi_function
from ...dialects.core.dims import bindings
from ...dialects.core.types import Element, stored_shape, type_of
from ...dialects.reference import types as numpy_types
from ...runtime import Kernel
from . import private
from .call import PACKED, Kind, kind_of
from .conversions import DTYPES, element_for
from .custom_ops import opaque
from .devices import is_on_current_gpu, made_current
from .graphs import add_call, aten, examples, hoist, inverse, memory_order, name_of, size_before, val
from .padding import with_aligned_rows
from .symbolic_sizes import evaluate
from .translate import Translation, scalar_dtype

_VERSION = 1
_MOST_TOKENS = 1 << 17
"""Where a range with no bound ends. It is twice as far as the grid on which variants are chosen."""

Shapes = Mapping[str, int | range]
Wanted = tuple[str, Shapes, torch.device]
"""An encoded program, with the sizes and the device to build it for."""


@dataclass(frozen=True)
class Options:
    """`compile`'s options, and whether the interpreter runs the program instead."""

    fast_math: bool = False
    tune: bool = False
    schedule: Mapping[str, Any] = field(default_factory=dict)
    interpreter: bool = False


def to_numpy(tensor: torch.Tensor) -> Any:
    raw = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if tensor.dtype == PACKED:
        return from_storage(raw.numpy().reshape(tuple(tensor.shape)), Element.f4E2M1FN)
    return raw.numpy().view(numpy_types.DTYPES[element_for(tensor.dtype)]).reshape(tuple(tensor.shape))


@functools.cache
def fingerprint() -> str:
    """Changes with fgc's sources, and with the tools that build its kernels."""
    sources = b"".join(each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(toolchain().encode() + sources).hexdigest()


def _bound(module: ModuleOp) -> list[Any]:
    """Which axis of which argument gives each of a program's sizes."""
    arguments = map(type_of, epi_function(module, None).body.args)
    return list(bindings([stored_shape(each.element, each.shape) for each in arguments]).values())


def _sizes(bound: Sequence[Any], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    return {
        each.name: shapes[each.argument][each.axis] * each.scale.denominator // each.scale.numerator
        for each in bound
    }


def sizes_of(translation: Translation) -> dict[str, private.Size]:
    """The size in PyTorch that each of a program's names stands for."""
    given = map(val, translation.tensors)
    shapes = [
        [t.shape[axis] for axis in memory_order(t)] if isinstance(t, torch.Tensor) else [] for t in given
    ]
    return _sizes(_bound(translation.module), [*shapes, translation.unbound])


class FusedProgram:
    def __init__(self, encoded: str) -> None:
        fields = json.loads(encoded)
        if fields["version"] != _VERSION:
            raise ValueError(f"fgc::run reads programs of version {_VERSION}, got {fields['version']!r}")
        self.encoded, self.text = encoded, fields["epi"]
        self.options = Options(**fields["options"])
        self._module = parse(self.text)
        self._function = epi_function(self._module, None)
        self._bound = _bound(self._module)
        self._results = [type_of(each) for each in self._function.returned]
        self._single = len(self._results) == 1
        self._kernel: Kernel | None = None
        self._shapes: list[Shapes] = []  # those that it has been built for

    def _sizes(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        return _sizes(self._bound, [each.shape for each in tensors])

    def empty_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sizes, device = self._sizes(tensors), tensors[0].device
        return [
            torch.empty(
                [evaluate(dim, sizes.__getitem__) for dim in each.shape],
                dtype=DTYPES[each.element],
                device=device,
            )
            for each in self._results
        ]

    @functools.cached_property
    def _fixed_results(self) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
        """Each result's shape, strides and type, if no argument decides them."""
        if self._bound:
            return []
        results = self.empty_results([torch.empty(0, device="meta")])
        return [(tuple(each.shape), each.stride(), each.dtype) for each in results]

    @functools.cached_property
    def _tokens(self) -> list[str]:
        return Shortlists(Program(self._module)).tokens

    def shapes(self, fakes: Sequence[torch.Tensor]) -> Shapes:
        """For `compile`. A dynamic size that counts tokens has all its values, and any other this call's."""
        sizes = self._sizes(fakes)
        shapes: dict[str, int | range] = dict(zip(sizes, examples(sizes.values()), strict=True))
        for name, size in sizes.items():
            if isinstance(private.settled(size), torch.SymInt) and name in self._tokens:
                allowed = private.bounds(size)
                last = min(allowed[-1], self._function.facts.bounds.get(name, allowed[-1]))
                shapes[name] = range(max(allowed[0], 1), min(last, max(_MOST_TOKENS, allowed[0])) + 1)
        return shapes

    def build(self, shapes: Iterable[Shapes], device: torch.device) -> Kernel:
        """The kernel, with the variants for these sizes on this device. Tuning waits for the first call."""
        options = self.options
        new = [] if options.tune else [each for each in shapes if each not in self._shapes]
        if self._kernel is None or new:
            with made_current(device):
                kernel = compile(
                    self._module,
                    fast_math=options.fast_math,
                    shapes=new,
                    schedule=options.schedule,
                    tune=options.tune,
                )
            # A CUDA graph may hold an earlier kernel's code. That kernel finds the new variants in the cache.
            self._kernel, self._shapes = self._kernel or kernel, self._shapes + new
        return self._kernel

    def _interpreted(self, tensors: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
        results = self.empty_results(tensors)
        arrays = interpret(self._module, *map(to_numpy, tensors), *numbers)
        for result, array in zip(results, [arrays] if self._single else arrays, strict=True):
            raw = np.array(array, order="C").reshape(-1).view(np.uint8)
            result.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
        return results

    def __call__(
        self, tensors: list[torch.Tensor], numbers: list[Any], out: list[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """Results of fixed sizes come from Inductor's allocator, which is quicker than `torch.empty`."""
        if self.options.interpreter:
            found = self._interpreted(tensors, numbers)
            return list(map(torch.Tensor.copy_, out, found)) if out else found
        if torch.is_grad_enabled():
            tensors = [each.detach() for each in tensors]
        kernel = self._kernel or self.build([self._sizes(tensors)], tensors[0].device)
        if not out and self._fixed_results and is_on_current_gpu(tensors[0]):
            out = [private.empty_on_current_gpu(*each) for each in self._fixed_results]
        results = kernel(*tensors, *numbers, out=out)
        return [results] if self._single else list(results)


program = functools.cache(FusedProgram)


def _run(
    encoded: str, tensors: list[Any], integers: list[int] | None, floats: list[float]
) -> list[torch.Tensor]:
    """AOTInductor passes None for an empty list of integers."""
    return program(encoded)(tensors, integers + floats if integers else floats)


def _fake(encoded: str, tensors: list[Any], integers: list[Any], floats: list[Any]) -> list[torch.Tensor]:
    return program(encoded).empty_results(tensors)


# The op has no derivative of its own: graphs are differentiated before their regions become calls of it.
run: Callable[..., list[torch.Tensor]] = opaque(
    "run(str program, Tensor[] tensors, SymInt[] integers, Scalar[] floats) -> Tensor[]", _run, _fake
)
private.call_directly(run, _run)


def encode(translation: Translation, options: Options) -> str:
    return encode_text(print_ir(translation.module), options)


def encode_text(text: str, options: Options) -> str:
    return json.dumps({"version": _VERSION, "epi": text, "options": asdict(options)})


def wanted_by(graph: Graph) -> list[Wanted]:
    """What to build, so that no call of a graph has to wait for a build."""
    wanted: list[Wanted] = []
    for node in graph.find_nodes(op="call_function", target=run):
        encoded, fakes = node.args[0], [val(each) for each in node.args[1]]
        if (each := (encoded, program(encoded).shapes(fakes), fakes[0].device)) not in wanted:
            wanted.append(each)
    return wanted


def build_all(wanted: Iterable[Wanted]) -> None:
    """Most of a build happens in other processes, so threads overlap them."""
    uses: dict[FusedProgram, tuple[list[Shapes], torch.device]] = {}
    for encoded, shapes, device in wanted:
        if not program(encoded).options.interpreter:
            uses.setdefault(program(encoded), ([], device))[0].append(shapes)
    sizes = (size for shapes, _ in uses.values() for each in shapes for size in each.values())
    variants = MOST_VARIANTS if any(isinstance(each, range) for each in sizes) else 1
    with ThreadPoolExecutor(max(2 * job_count() // variants, 1)) as pool:  # each has threads for its variants
        list(pool.map(lambda each: each.build(*uses[each]), uses))


def _permuted(before: Node, node: Node, order: Sequence[int]) -> Node:
    return node if list(order) == sorted(order) else add_call(before, aten.permute.default, node, list(order))


def _as_argument(matmul: Node, node: Node) -> Node:
    """A tensor in the order of memory. A scalar gets to the device by a `mul`, as a copy would wait."""
    value, device = val(node), val(matmul).device
    if isinstance(value, torch.Tensor) and value.dim():
        return _permuted(matmul, node, memory_order(value))
    if name_of(node) == "inductor_lookup_seed":  # a view takes no kernel
        return add_call(matmul, aten.select.int, node.args[0], 0, node.args[1])
    dtype = scalar_dtype(value)
    if isinstance(value, torch.Tensor):
        if value.dtype != dtype:
            node = add_call(matmul, torch.ops.prims.convert_element_type.default, node, dtype)
        if value.device == device:
            return node
    one = add_call(matmul, aten.full.default, [], 1, dtype=dtype, device=device)
    return add_call(matmul, aten.mul.Tensor, one, node)


def replace(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    translation: Translation,
    encoded: str,
    padded: Collection[Node] = (),
    anchor: Node | None = None,
) -> None:
    """Puts one call in place of `nodes`, of which those with other users stay. Raises Unsupported.

    The tensors in `padded` are passed with strides that TMA can take. The call goes before `anchor`, which
    is the first matmul by default.
    """
    anchor = anchor or next(each for each in nodes if kind_of(each) is Kind.MATMUL)
    graph, previous = anchor.graph, anchor.prev
    sizes = [size_before(anchor, each) for each in translation.unbound]
    integers = [
        each if isinstance(each, Node) else size_before(anchor, each) for each in translation.integers
    ]
    tensors = [_as_argument(anchor, each) for each in translation.tensors]
    for i in (i for i, each in enumerate(translation.tensors) if each in padded):
        tensors[i] = with_aligned_rows(anchor, tensors[i])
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

"""From nodes of an ATen graph to an `epi` module."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...compiler.driver.pipeline import run_pipeline
from ...dialects import epi
from ...dialects.core.diagnostics import CompileError, Position
from ...dialects.core.dims import Dim, bindings, product
from ...dialects.core.types import Element, ScalarType, TensorType, ValueType
from . import private
from .aten_matmuls import operands
from .call import PACKED, RULES, Call, Kind, kind_of
from .conversions import conformed, element_for, rounded
from .graphs import Unsupported, examples, inverse, is_tensor, memory_order, name_of, source_of, tensors, val
from .overflow import is_watched, rounds
from .specialising import row_symbols
from .symbolic_sizes import Restart, Sizes
from .whole_parts import needed_quotients
from .writer import Writer, element_of, shape_of

Locate = Callable[[Node], Position | None]


@dataclass(frozen=True)
class Translation:
    """A region's program. It takes and gives tensors with their axes in the order of memory.

    Its arguments are `tensors`, then an empty tensor with the axes `unbound` and 0 if there are any,
    then `integers` and `floats`. `sizes` has each name's value in the call that is being compiled.
    A node in `tensors` may be a scalar that the program takes as a tensor on its device, of `scalar_dtype`.
    """

    module: ModuleOp
    tensors: list[Node]
    unbound: list[torch.SymInt]
    integers: list[Node | torch.SymInt]
    floats: list[Node | float]
    sizes: dict[str, int]


class Tiles(NamedTuple):
    """For a region with no matmul: the inputs that lie in memory as a matrix with so many columns."""

    matrices: Collection[Node]
    columns: private.Size


def scalar_dtype(scalar: torch.Tensor | torch.SymFloat) -> torch.dtype:
    dtype = scalar.dtype if isinstance(scalar, torch.Tensor) else torch.float64
    return torch.float32 if dtype == torch.float64 else dtype


class _Translator:
    def __init__(
        self, name: str, nodes: Sequence[Node], sizes: Sizes, locate: Locate, required: Collection[Node]
    ) -> None:
        self.nodes, self.sizes, self.locate, self.required = nodes, sizes, locate, required
        self.computed = set(nodes)
        self.values: dict[Any, Any] = {}
        matmul = next((each for each in nodes if kind_of(each) is Kind.MATMUL), None)
        if matmul is not None:
            a, b = (val(each).shape for each in operands(matmul))
            for label, size in (("M", a[-2]), ("K", a[-1]), ("N", b[-1])):
                sizes.suggest(label, size)
            sizes.rows = row_symbols(matmul)
        position = locate(matmul or nodes[0]) if nodes else None
        self.w = Writer(name, position and position.location())

    def outside(self, given: Node | torch.SymInt) -> SSAValue:
        """The value of a node that is not translated, or of a size."""
        raise NotImplementedError

    def tensor_type(self, shape: Sequence[private.Size], dtype: torch.dtype) -> TensorType:
        return TensorType.of(element_for(dtype), self.sizes.shape(shape))

    def value(self, given: Any) -> SSAValue:
        if isinstance(given, Node) and given in self.computed:
            return self.values[given]
        number = private.settled(val(given))
        if isinstance(number, bool | int | float):
            return self.w.constant(number)
        if not isinstance(given, Node | torch.SymInt):
            raise Unsupported(f"fgc cannot compute with {given!r}")
        key = private.expression(number) if isinstance(number, torch.SymInt) else given
        if key not in self.values:
            self.values[key] = self.outside(given)
        return self.values[key]

    @contextlib.contextmanager
    def at(self, node: Node) -> Iterator[None]:
        if position := self.locate(node):
            self.w.location = position.location()
        try:
            try:
                yield
            except CompileError as fault:
                raise Unsupported(fault.message) from None
        except Unsupported as fault:
            fault.node = fault.node or node
            raise

    def _translated(self, node: Node) -> SSAValue | list[SSAValue]:
        if name_of(node) == "getitem":
            return self.values[node.args[0]][node.args[1]]
        if name_of(node) not in RULES:
            raise Unsupported(f"fgc cannot compute {getattr(node.target, '__name__', node.target)}")

        def fitted(value: SSAValue, dtype: torch.dtype) -> SSAValue:
            return (rounded if is_watched(node, dtype) else conformed)(self.w, value, element_for(dtype))

        def operand(given: Any) -> SSAValue:
            """Inductor's passes replace some watched nodes, such as a GEMM that they pad, by plain ones."""
            is_rounded = is_tensor(given) and is_watched(node, val(given).dtype)
            return fitted(self.value(given), val(given).dtype) if is_rounded else self.value(given)

        if RULES[name_of(node)][0] is Kind.POINTWISE:
            self._equate_broadcast_sizes(node)
        call = Call(node, self.w, self.sizes, operand, self._may_skip, node in self.required)
        result = RULES[name_of(node)][1](call)
        results = [result] if isinstance(result, SSAValue) else result
        values = [fitted(each, like.dtype) for each, like in zip(results, tensors(node), strict=True)]
        return values[0] if isinstance(result, SSAValue) else values

    def _equate_broadcast_sizes(self, node: Node) -> None:
        """PyTorch only guards that a size equals a quotient of another, as a count of groups does."""
        shapes = [val(each).shape[::-1] for each in node.all_input_nodes if is_tensor(each)]
        for first, second in itertools.permutations(shapes, 2):
            for size, other in zip(first, second, strict=False):
                if (
                    isinstance(size, torch.SymInt)
                    and (private.example(size) or 1) == private.example(other) != 1
                ):
                    self.sizes.equate(size, self.sizes.dim(other))

    def _may_skip(self, node: Node) -> bool:
        return node in self.computed and not rounds(node)

    def run(self, outputs: Sequence[Node]) -> list[SSAValue]:
        for node in self.nodes:
            with self.at(node):
                self.values[node] = self._translated(node)
        results = []
        for node in outputs:
            with self.at(node):
                held = self.tensor_type(val(node).shape, val(node).dtype)
                results.append(rounded(self.w, self.w.broadcast(self.value(node), held.shape), held.element))
        return results

    def _may_require(self, quotient: Dim) -> bool:
        """Whether the program may ask for it to be exact. That is a guard, so other calls get a new graph."""
        return self.sizes.is_whole_in_example(quotient)

    def finish(self, results: Sequence[SSAValue]) -> ModuleOp:
        module = self.w.finish(results)
        run_pipeline(module, "canonicalize, cse")
        if quotients := needed_quotients(module, self._may_require):
            self.w.function.facts = self.w.function.facts.with_exact(filter(self.sizes.is_whole, quotients))
        return module


class _Region(_Translator):
    """Whatever the nodes use becomes an argument."""

    def __init__(
        self,
        nodes: Sequence[Node],
        sizes: Sizes,
        locate: Locate,
        required: Collection[Node],
        floats_on_device: bool,
        tiles: Tiles | None,
    ) -> None:
        super().__init__("fused", nodes, sizes, locate, required)
        self.floats_on_device, self.tiles = floats_on_device, tiles
        self.inputs: tuple[list[Any], ...] = [], [], []
        placed = tiles.matrices if tiles else (each for each in nodes if kind_of(each) is Kind.MATMUL)
        self.device = next((tensors(each)[0].device for each in placed), None)

    def _argument(self, group: int, given: Any, held: ValueType) -> SSAValue:
        position = sum(map(len, self.inputs[: group + 1]))
        self.inputs[group].append(given)
        return self.w.argument(f"{'tif'[group]}{len(self.inputs[group]) - 1}", held, position)

    def _in_tiles(self, given: Node | torch.SymInt, value: SSAValue) -> SSAValue:
        """Less the zeros of a matmul whose K is 0, so that all that follows is its epilogue."""
        if not self.tiles or given not in self.tiles.matrices or not element_of(value).is_float:
            return value
        w, columns, nothing = self.w, self.sizes.dim(self.tiles.columns), Dim.of(0)
        shapes = (product(shape_of(value)) / columns, nothing), (nothing, columns)
        one = w.cast(w.constant(1.0), Element.f8E4M3FN)  # which takes no prologue
        a, b = (w.op(epi.BroadcastOp, one, type=TensorType.of(Element.f8E4M3FN, each)) for each in shapes)
        return w("sub", value, w.reshape(w.op(epi.MatmulOp, a, b), shape_of(value)))

    def outside(self, given: Node | torch.SymInt) -> SSAValue:
        match value := val(given):
            case torch.SymInt():
                return self._argument(1, given, ScalarType.of(Element.i64))
            case torch.SymFloat() if not self.floats_on_device or private.follows_from_sizes(value):
                return self._argument(2, given, ScalarType.of(Element.f32))
            case torch.SymFloat() | torch.Tensor(ndim=0):
                return self._argument(0, given, self.tensor_type([], scalar_dtype(value)))
            case torch.Tensor() if self.device in (None, value.device) and value.layout == torch.strided:
                order = memory_order(value)
                shape = [value.shape[axis] for axis in order]
                if value.dtype == PACKED and shape:
                    *outer, pairs = self.sizes.shape(shape)
                    held = TensorType.of(Element.f4E2M1FN, [*outer, pairs * 2])
                else:
                    held = self.tensor_type(shape, value.dtype)
                return self.w.permute(self._in_tiles(given, self._argument(0, given, held)), inverse(order))
            case torch.Tensor():
                raise Unsupported(
                    f"a kernel on {self.device} needs dense tensors there, not on {value.device}"
                )
            case _:
                raise Unsupported(f"a kernel cannot take a {type(value).__name__}")

    def translation(self, outputs: Sequence[Node]) -> Translation:
        results = self.run(outputs)
        ordered = [
            self.w.permute(v, memory_order(val(node))) for v, node in zip(results, outputs, strict=True)
        ]
        if torch.compiler.is_exporting() and not self.inputs[2]:
            self._argument(2, 0.0, ScalarType.of(Element.f32))  # `export.save` cannot write an empty list
        missing = self.w.unbound()
        if missing:
            self.w.argument("sizes", TensorType.of(Element.i8, [*missing, 0]), len(self.inputs[0]))
        unbound = [self.sizes.size(name) for name in missing]
        names = bindings([shape_of(each) for each in self.w.function.body.args])
        sizes = dict(zip(names, examples(map(self.sizes.size, names)), strict=True))
        given, integers, floats = self.inputs
        return Translation(self.finish(ordered), given, unbound, integers, floats, sizes)


def _in_order_of_need(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """An order that does not depend on the rest of the graph, so that equal layers give equal programs."""
    unseen, ordered = set(nodes), list[Node]()
    starts = [*(each for each in nodes if kind_of(each) is Kind.MATMUL), *outputs]
    work = [(each, False) for each in reversed(starts)]
    while work:
        node, is_ready = work.pop()
        if is_ready:
            ordered.append(node)
        elif node in unseen:
            unseen.remove(node)
            work += [(node, True), *((each, False) for each in reversed(node.all_input_nodes))]
    return ordered


def as_region(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    locate: Locate = source_of,
    required: Collection[Node] = (),
    floats_on_device: bool = False,
    tiles: Tiles | None = None,
) -> Translation:
    """Raises Unsupported.

    The nodes in `required` cannot be left to PyTorch, so they are translated even at the cost of a kernel.
    `floats_on_device` is for a call that `torch.compile` will trace. That keeps a Python float variable only
    where it multiplies a tensor or the like, and compiles again for each value that an operator is given.
    """
    sizes, nodes = Sizes(may_fix=False), _in_order_of_need(nodes, outputs)
    while True:
        with contextlib.suppress(Restart):
            return _Region(nodes, sizes, locate, required, floats_on_device, tiles).translation(outputs)


class _Function(_Translator):
    """The arguments are given, so a size can be a number only by becoming a literal."""

    def outside(self, given: Node | torch.SymInt) -> SSAValue:
        if isinstance(given, Node) and given.op == "get_attr":
            raise Unsupported("this uses a tensor that is not an argument; pass it as one")
        self.sizes.fix([val(given)], f"fgc cannot compute {given}")

    def _may_require(self, quotient: Dim) -> bool:
        """Other calls would be errors, so only if the function itself has asked for it."""
        return self.sizes.is_known_whole(quotient)

    def _translated(self, node: Node) -> SSAValue | list[SSAValue]:
        if name_of(node) == "_local_scalar_dense":
            return self.value(node.args[0])
        return super()._translated(node)

    def module(self, arguments: Mapping[Node, tuple[str, bool]], outputs: Sequence[Node]) -> ModuleOp:
        for node, (name, on_host) in arguments.items():
            with self.at(node):
                held = self.tensor_type(val(node).shape, val(node).dtype)
            self.values[node] = self.w.argument(name, ScalarType.of(held.element) if on_host else held)
        results = self.run(outputs)
        if missing := self.w.unbound():
            self.sizes.fix(map(self.sizes.size, missing), "fgc cannot work out a size from the arguments")
        return self.finish(results)


def as_function(
    name: str, nodes: Sequence[Node], arguments: Mapping[Node, tuple[str, bool]], outputs: Sequence[Node]
) -> ModuleOp:
    """`arguments` gives each one's name, and whether it is a host scalar. Raises Unsupported."""
    sizes = Sizes(may_fix=True)
    while True:
        with contextlib.suppress(Restart):
            return _Function(name, nodes, sizes, source_of, set(nodes)).module(arguments, outputs)


def located(fault: Unsupported) -> CompileError:
    return CompileError(str(fault), fault.node and source_of(fault.node))

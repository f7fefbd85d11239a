"""The vocabulary of printed code: a graph that says what one point of a kernel's domain computes.

Printed code only builds the graph. Each kernel then evaluates it at the points that its threads hold,
in an order that suits its registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...prologue import InputBox
from .dsl import Value, as_value, constant
from .formats import cast
from .parameters import Index, Parameters, Tensor
from .views import Piece, StridedView

Steps = Mapping[str, int]
"""The coordinates on which a value depends. It is constant on aligned runs of that many positions."""

Coordinates = Mapping[str, Value]
Locate = Callable[..., Index]
"""Gives an index from the coordinates, and then from the values of any computed indices."""
View = Value | StridedView
"""The address of a tensor map for TMA, or a view that the kernel addresses itself."""
_MOST_ADDED = 11_000_000
"""The f32 that an H100's L2 holds beside the operands. Adding to lines that miss is slower than loading."""


def _within(index: Index, limits: Mapping[int, Value | int], condition: Value | bool) -> Value | bool:
    for axis, limit in limits.items():
        condition = as_value(index[axis]).compare("ult", limit) & condition
    return condition


@dataclass(eq=False)
class Node:
    steps: Steps
    operands: tuple[Node, ...]


@dataclass(eq=False)
class Apply(Node):
    function: Callable[..., Value]


@dataclass(eq=False)
class Position(Node):
    locate: Callable[[Coordinates], Value | int]


@dataclass(eq=False)
class Load(Node):
    tensor: Tensor
    locate: Locate
    limits: Mapping[int, Value | int]
    staged: bool
    run: Value | int | None = None  # how many rows share a staged vector, unless all do
    contiguous: bool = False  # whether such a vector lies along the tensor's last axis
    sweep: int = 0  # that first needs it
    box: InputBox | None = None  # in a prologue, where a stage holds it
    mapped: tuple[int, Locate] | None = None  # the number of the box's optional view, and its place there

    def read(self, at: Coordinates, computed: Sequence[Value], inside: Value | bool) -> Value:
        index = self.locate(at, *computed)
        return self.tensor.read(index, _within(index, self.limits, inside))


@dataclass(eq=False)
class Accumulator(Node):
    """One part of the GEMM's columns from `first` on. Each split is (parts, run, part), slowest first."""

    first: int
    splits: Sequence[tuple[int, int, int]]

    def source(self, column: Any) -> Any:
        """The accumulator's column for one of the part's, which may be a device value."""
        for parts, run, part in self.splits:
            column = (column // run * parts + part) * run + column % run
        return self.first + column


@dataclass(eq=False)
class RowSum(Accumulator):
    """The sum along K of the term of A's prologue whose number is `first`."""


@dataclass(eq=False)
class Paired(Node):
    """In a prologue, one register made of its operand's values at an even k and at the next."""

    function: Callable[[Value, Value], Value]


@dataclass(eq=False)
class Nibbles(Node):
    """In a prologue, 4-bit fields that follow each other along K in the words of `load`.

    `function` takes a word and a bit, 0 or 4. A pair's fields start at that bit of each half of the word.
    """

    load: Load
    function: Callable[[Value, int], Value]


class Prologue(NamedTuple):
    """The graph that computes A, whose `row` is "m", or one accumulator's B, whose `row` is "j"."""

    row: str
    nodes: Sequence[Node]
    pairs: Node
    terms: Sequence[Node]

    @property
    def side(self) -> str:
        return "a" if self.row == "m" else "b"

    @property
    def axis(self) -> str:
        """The GEMM's coordinate that `row` follows."""
        return "m" if self.row == "m" else "n"


@dataclass(eq=False)
class Transfer:
    """A full-size tensor that moves through shared memory. Its `values` are interleaved along a row."""

    view: View
    element: str
    locate: Locate
    written: bool
    sweep: int
    values: Sequence[Node] = ()
    clipped: bool = False  # whether it stops at the last row of the tile's group
    wraps: bool = False  # whether the view's first row follows its last, as a per-position operand's does
    transposed: bool = False  # whether the view is contiguous along the tile's rows, and has them first
    pooled: bool = False  # whether such a view's box has a warpgroup's rows, and not a warp's
    position: Node | None = None  # of each row in the view, for a scatter; one out of range writes nothing
    in_place: Value | None = None  # of a sum and of its addend: whether they are one tensor, and TMA adds


@dataclass(eq=False)
class Transferred(Node):
    """One of the values of a `Transfer` from memory."""


@dataclass(eq=False)
class Reduce(Node):
    """Combines its operand along the coordinates in `over`, taking every `over[name]`th position."""

    kind: str
    element: str
    over: Steps
    masked: tuple[str, ...]
    level: str | None  # where a GEMM's elements meet; for "grid" or none, at the cheapest level of a tile
    sweep: int  # in which it takes its operand

    @property
    def cluster(self) -> bool:
        return self.level == "cluster"


@dataclass(eq=False)
class Store:
    """Writes `values` to consecutive elements, from the first position of each run in `steps`."""

    tensor: Tensor
    locate: Locate
    steps: Steps
    values: tuple[Node, ...]
    computed: tuple[Node, ...]
    limits: Mapping[int, Value | int]  # from which on an axis's index drops the values
    sweep: int = 0

    def write(
        self, at: Coordinates, computed: Sequence[Value], values: Sequence[Value], condition: Value | bool
    ) -> None:
        index = self.locate(at, *computed)
        self.tensor.write(index, values, _within(index, self.limits, condition))


@dataclass(frozen=True)
class Scales:
    """The scales of A or of a segment of B: one for each `block` of rows or columns by `block_k` of K.

    The segment's columns are `first`, and then every `step`th. Unless it is `aligned`, `first` may lie
    anywhere in a block.
    """

    tensor: Tensor
    locate: Locate
    block: int
    block_k: int
    columns: Value | int = 0
    first: Callable[[Coordinates], Value | int] = lambda at: 0
    step: int = 1
    aligned: bool = True


class Gather(NamedTuple):
    """An operand's coordinate "m" or "k" goes through a vector of positions."""

    axis: str
    positions: Tensor


@dataclass(eq=False)
class Term:
    """One A times B that goes into the accumulators. If it has a `factor`, it is the first."""

    operands: dict[str, list[tuple[View, Locate, int]]]
    gathers: dict[str, Gather]
    depth: Value | int
    scales: dict[str, list[Scales]]
    factor: Callable[[], Value] | None = None


def _common(nodes: Iterable[Node], steps: Steps) -> Steps:
    common = dict(steps)
    for node in nodes:
        for name, step in node.steps.items():
            common[name] = math.gcd(common.get(name, 0), step)
    return common


@dataclass
class KernelGraph:
    """The `t` of printed code, whose calls record the kernel's operands, nodes and stores."""

    parameters: Parameters
    extents: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    operands: dict[str, list[tuple[View, Locate, int]]] = field(default_factory=dict)
    gathers: dict[str, Gather] = field(default_factory=dict)
    addends: list[Term] = field(default_factory=list)
    scales: dict[str, list[Scales]] = field(default_factory=dict)
    prologues: list[Prologue] = field(default_factory=list)
    tile_k: int | None = None  # with prologues, the k that a stage holds
    stage_bytes: int | None = None  # and its size
    ends: tuple[Tensor, Value | int] | None = None
    counter: Tensor | None = None  # of the tiles that a dynamic tile scheduler has handed out
    partial_sums: Tensor | None = None  # the workspace of stream-K
    clusters: tuple[Value, Value] | None = None  # in a shared launch: this one's number among how many
    skips_ungrouped_rows: bool = False  # whether rows past the last group get no tiles
    has_one_epilogue: bool = False  # or the usual tile gets a copy with no masks and all its vectors staged

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def domain(self, extents: Mapping[str, Value | int]) -> None:
        self.extents = {name: as_value(extent, "i64") for name, extent in extents.items()}

    def view(self, tensor: Tensor, origin: Index, *dims: Sequence[Any], as_bytes: bool = False) -> View:
        """Each of `dims` lists the fields of its `Piece`s. `as_bytes` counts 4-bit elements in pairs."""
        held = replace(tensor, element="ui8") if as_bytes else tensor
        return StridedView(held, origin, [[Piece(*fields) for fields in dim] for dim in dims])

    def operand(self, side: str, view: View, locate: Locate, step: int = 1) -> None:
        """Adds every `step`th row of A ("a") or column of B ("b") to each pipeline stage."""
        self.operands.setdefault(side, []).append((view, locate, step))

    def gather(self, side: str, axis: str, positions: Tensor) -> None:
        self.gathers[side] = Gather(axis, positions)

    def addend(self, depth: Value | int, factor: float, scale: Callable[[], Value] | None = None) -> None:
        """Makes the operands so far a term of their own. `scale` reads a scalar that multiplies it."""

        def whole_factor() -> Value:
            return cast(scale(), "f32") * factor if scale else constant(factor, "f32")

        applied = whole_factor if scale or factor != 1 else None
        self.addends.append(Term(self.operands, self.gathers, depth, self.scales, applied))
        self.operands, self.gathers, self.scales = {}, {}, {}

    @property
    def terms(self) -> list[Term]:
        """In the order in which the mainloop takes them."""
        return [*self.addends, Term(self.operands, self.gathers, self.extents["k"], self.scales)]

    def during(self, term: Term) -> KernelGraph:
        """The graph as the mainloop sees it while it multiplies one term, whose scales it then has."""
        return replace(self, scales=term.scales)

    def prologue(self, row: str, body: Callable[[KernelGraph], Sequence[Node]]) -> list[Node]:
        """`body` gives the operand's pairs, and then any terms to sum. This gives their sums."""
        pairs, *terms = body(inner := KernelGraph(self.parameters))
        self.prologues.append(Prologue(row, inner.nodes, pairs, terms))
        return [self._add(RowSum({"m": 1}, (), number, ())) for number in range(len(terms))]

    def paired(self, function: Callable[..., Value], node: Node, *arguments: Any) -> Node:
        return self._add(Paired(node.steps, (node,), lambda low, high: function(low, high, *arguments)))

    def nibbles(self, function: Callable[..., Value], load: Load, *arguments: Any) -> Node:
        steps = {**load.steps, "k": 2}
        return self._add(Nibbles(steps, (), load, lambda both, first: function(both, first, *arguments)))

    @property
    def segments(self) -> int:
        """How many runs of B's columns lie side by side in a tile."""
        return len(self.operands.get("b") or self.prologues)

    def scale(self, side: str, *fields: Any, **named: Any) -> None:
        """Gives the `Scales` of the operand that was added last."""
        self.scales.setdefault(side, []).append(Scales(*fields, **named))

    def groups(self, ends: Tensor, count: Value | int) -> None:
        self.ends = ends, count

    def accumulator(self, first: int, *splits: tuple[int, int, int]) -> Node:
        return self._add(Accumulator({"m": 1, "n": 1}, (), first, splits))

    def __call__(self, function: Callable[..., Value], *arguments: Any) -> Node:
        """Applies a pointwise function to nodes, which come before any other arguments."""
        nodes = tuple(argument for argument in arguments if isinstance(argument, Node))
        rest = arguments[len(nodes) :]
        return self._add(Apply(_common(nodes, {}), nodes, lambda *values: function(*values, *rest)))

    def constant(self, number: float, element: str) -> Node:
        return self(constant, number, element)

    def scalar(self, buffer: Tensor) -> Node:
        return self(buffer.scalar)

    def position(self, locate: Callable[[Coordinates], Value | int], steps: Steps) -> Node:
        return self._add(Position(steps, (), locate))

    def load(
        self,
        tensor: Tensor,
        locate: Locate,
        steps: Steps,
        *computed: Node,
        limits: Mapping[int, Value | int] | None = None,
        staged: bool = False,
        **fields: Any,
    ) -> Node:
        """Reads an element, or zero where an axis in `limits` has an index that is not below its limit.

        A `staged` load is a vector along the columns, which a tile reads once, into shared memory. `fields`
        are any further ones of the `Load`.
        """
        common = _common(computed, steps)
        return self._add(Load(common, computed, tensor, locate, limits or {}, staged, **fields))

    def load_tile(
        self, view: View, element: str, locate: Locate, count: int = 1, sweep: int = 0, wraps: bool = False
    ) -> list[Node]:
        values = [self._add(Transferred({"m": 1, "n": 1}, ())) for _ in range(count)]
        self.transfers.append(Transfer(view, element, locate, False, sweep, values, wraps=wraps))
        return values

    def reduce(
        self,
        value: Node,
        kind: str,
        element: str,
        over: Steps,
        steps: Steps,
        masked: tuple[str, ...] = (),
        level: str | None = None,
        sweep: int = 0,
    ) -> Node:
        """Reduces to one value for each run in `steps`, leaving out what lies past a `masked` extent."""
        return self._add(Reduce(steps, (value,), kind, element, over, masked, level, sweep))

    def store(
        self,
        tensor: Tensor,
        locate: Locate,
        steps: Steps,
        values: Sequence[Node],
        *computed: Node,
        limits: Mapping[int, Value | int] | None = None,
        sweep: int = 0,
    ) -> None:
        self.stores.append(Store(tensor, locate, steps, tuple(values), computed, limits or {}, sweep))

    def store_tile(
        self, view: View, element: str, locate: Locate, values: Sequence[Node], sweep: int = 0, **fields: Any
    ) -> None:
        """`fields` are any further ones of the `Transfer`."""
        self.transfers.append(Transfer(view, element, locate, True, sweep, values, **fields))

    def adds_in_place(self, addend: Node, argument: Tensor, result: Tensor, size: Value | int) -> None:
        """The last tile stored is a sum of `size` elements. TMA adds it if `result` is `argument`, and is
        small enough to be in L2 still. The tile `addend` is then not loaded."""
        (load,) = (each for each in self.transfers if addend in each.values and not each.written)
        in_place = argument.base.equals(result.base) & (as_value(size, "i64") < _MOST_ADDED)
        load.in_place = self.transfers[-1].in_place = in_place


class Evaluator:
    """Evaluates nodes at points, each once. A kernel says which points are the same to a node."""

    def __init__(self) -> None:
        self.known: dict[tuple[Node, Any], Value] = {}

    def project(self, node: Node, point: Any) -> Hashable:
        raise NotImplementedError

    def source(self, node: Node, point: Any, operands: Sequence[Value]) -> Value:
        """The value of a node that is given, or is not an `Apply`."""
        raise NotImplementedError

    def is_given(self, node: Node) -> bool:
        """Whether `source` has its value with no need of its operands."""
        return isinstance(node, Reduce)

    def __call__(self, root: Node, point: Any) -> Value:
        work = [root]
        while work:
            node = work[-1]
            key = (node, self.project(node, point))
            if key in self.known:
                work.pop()
                continue
            is_given = self.is_given(node)
            needed = () if is_given else node.operands
            keys = [(operand, self.project(operand, point)) for operand in needed]
            if missing := [each[0] for each in keys if each not in self.known]:
                work += reversed(missing)
                continue
            values = [self.known[each] for each in keys]
            if isinstance(node, Apply) and not is_given:
                self.known[key] = node.function(*values)
            else:
                self.known[key] = self.source(node, key[1], values)
        return self.known[root, self.project(root, point)]

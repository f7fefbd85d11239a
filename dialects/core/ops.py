"""The op classes behind the one syntax that every dialect shares.

A dialect subclasses them and lists its ops in `registry.py`. The parser and the printer need nothing else.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsolatedFromAbove, NoTerminator

from .attributes import get_attr, get_attrs, set_attr, to_attribute, to_python
from .diagnostics import CompileError, located
from .dims import Dim, Facts
from .kinds import BOOL, DIM, SIZE, STRING, Kind, checked, dict_of, list_of, one_of
from .types import ValueType, type_of

MANY = 1 << 31
"""The end of an `arity` range with no limit."""
MAINLOOPS = ("wgmma", "mma_sync", "tcgen05", "none")
"""Each generation of mainloop, named after its tensor-core instruction."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Op(Operation):
    """An op with declared attributes. `notes` are further ones that only earlier releases wrote."""

    attrs: ClassVar[Mapping[str, Kind]] = {}
    notes: ClassVar[Mapping[str, Kind]] = {}
    traits = traits_def()

    @property
    def mnemonic(self) -> str:
        """The name without its dialect."""
        return self.name.partition(".")[2]

    @property
    def facts(self) -> Facts:
        """Those of the function that holds it."""
        function = function_of(self)
        return function.facts if function else Facts()

    def attr(self, name: str) -> Any:
        """A declared attribute, or its default."""
        return get_attr(self, name, self.attrs[name].default)

    @classmethod
    def checked_attrs(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every declared attribute, with defaults filled in."""
        kinds = {**{name: cls.notes[name] for name in cls.notes.keys() & given.keys()}, **cls.attrs}
        return checked(cls.name, "attribute", kinds, given, unlisted=cls.notes)

    def margins(self) -> Iterable[Dim]:
        """Dimensions that must not be negative though no type spells them, such as what follows a slice."""
        return ()

    def check_signature(self) -> None:
        """Raises CompileError for a fault in the op's place, attributes, operand count or types."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises CompileError for any other fault. It may rely on the signatures of the function's ops."""

    def verify_(self) -> None:
        with located(self):
            self.check_signature()
            self.check()


@dataclass(frozen=True)
class OpInputs:
    """What inference works from. `written` and `count` are None where the results are not given."""

    operands: tuple[ValueType, ...]
    attrs: Mapping[str, Any]
    written: tuple[ValueType, ...] | None
    count: int | None
    facts: Facts


class PlainOp(Op):
    """`%results = dialect.op %operands {attributes} : types`."""

    arity: ClassVar[int | range] = 0

    @classmethod
    def infer(cls, given: OpInputs) -> Sequence[ValueType]:
        """The result types; by default, those written. A CompileError raised here gets the op's position."""
        return given.written or ()

    @classmethod
    def build(
        cls,
        operands: Sequence[SSAValue] = (),
        attrs: Mapping[str, Any] | None = None,
        types: Sequence[ValueType] | None = None,
        *,
        location: LocationAttr | None = None,
        count: int | None = None,
        facts: Facts | None = None,
    ) -> Self:
        """A detached op with inferred result types, which must agree with `types` and `count` if given.

        Attributes that are None are left out. `facts` defaults to those of the operands' function.
        """
        attributes = {name: to_attribute(value) for name, value in (attrs or {}).items() if value is not None}
        if facts is None:
            function = next(filter(None, (function_of(value.owner) for value in operands)), None)
            facts = function.facts if function else Facts()
        with located(location):
            results = cls._result_types(operands, attributes, types, count, facts)
        return cls.create(operands=operands, result_types=results, attributes=attributes, location=location)

    @classmethod
    def inferred(
        cls, operands: Sequence[SSAValue], attrs: Mapping[str, Any], facts: Facts
    ) -> tuple[ValueType, ...]:
        """The result types that `build` would give."""
        attributes = {name: to_attribute(value) for name, value in attrs.items() if value is not None}
        return cls._result_types(operands, attributes, None, None, facts)

    @property
    def result(self) -> OpResult:
        (result,) = self.results
        return result

    @classmethod
    def _result_types(
        cls,
        operands: Sequence[SSAValue],
        attributes: Mapping[str, Attribute],
        written: Sequence[ValueType] | None,
        count: int | None,
        facts: Facts,
    ) -> tuple[ValueType, ...]:
        arity = range(cls.arity, cls.arity + 1) if isinstance(cls.arity, int) else cls.arity
        if len(operands) not in arity:
            choices = ["at least"] if arity.stop == MANY else [f"{n} or" for n in arity[:-1]]
            wanted = " ".join([*choices, counted(arity[0] if arity.stop == MANY else arity[-1], "operand")])
            raise CompileError(f"{cls.name} takes {wanted}, not {len(operands)}")
        if written is not None:
            written = tuple(each.simplified(facts) for each in written)
            if count not in (None, len(written)):
                raise CompileError(f"{counted(len(written), 'type')} for {counted(count or 0, 'result')}")
            count = len(written)
        attrs = cls.checked_attrs({name: to_python(value) for name, value in attributes.items()})
        given = OpInputs(tuple(map(type_of, operands)), attrs, written, count, facts)
        results = tuple(each.simplified(facts) for each in cls.infer(given))
        if count not in (None, len(results)):
            raise CompileError(f"{cls.name} gives {counted(len(results), 'result')}, not {count}")
        for inferred, stated in zip(results, written or (), strict=False):
            if inferred != stated:
                raise CompileError(f"{cls.name} gives {inferred}, but {stated} is written")
        return results

    def check_signature(self) -> None:
        function = function_of(self)
        if function is None:
            raise CompileError(f"{self.name} must be inside a function")
        written = tuple(map(type_of, self.results))
        self._result_types(self.operands, self.attributes, written, None, function.facts)


class BodyOp(Op):
    """`%results = dialect.op @name(%arg: type, ...) attributes {...} {`. The body sees outer values."""

    traits = traits_def(NoTerminator())

    @classmethod
    def build(
        cls,
        name: str,
        arguments: Iterable[tuple[str, ValueType]] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        location: LocationAttr | None = None,
    ) -> Self:
        """A detached op with an empty body. Attributes that are None are left out."""
        arguments = tuple(arguments)
        properties = {"sym_name": name, "arg_names": [label for label, _ in arguments]}
        op = cls.create(
            properties={key: to_attribute(value) for key, value in properties.items()},
            regions=[Region(Block(arg_types=[each for _, each in arguments]))],
            location=location,
        )
        for key, value in (attrs or {}).items():
            set_attr(op, key, value)
        with located(op):
            cls.checked_attrs(get_attrs(op))
        return op

    @property
    def yielded(self) -> Sequence[SSAValue]:
        """The values of the body that become the op's results."""
        return ()

    @property
    def yielded_types(self) -> Sequence[Attribute]:
        """Those of the results."""
        return [value.type for value in self.yielded]

    def finished(self) -> Self:
        """The op with a result for each yielded value. It must be detached, with its body complete."""
        if not self.yielded:
            return self
        return self.create(
            result_types=self.yielded_types,
            properties=self.properties,
            attributes=self.attributes,
            regions=[self.detach_region(0)],
            location=self.location,
        )

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def sym_name(self) -> str:
        return to_python(self.properties["sym_name"])

    @property
    def arg_names(self) -> tuple[str, ...]:
        """The arguments' names as written, without the `%`."""
        return to_python(self.properties["arg_names"])

    def check_signature(self) -> None:
        if isinstance(self, Function) == (function_of(self.parent) is not None):
            where = "at the top level" if isinstance(self, Function) else "inside a function"
            raise CompileError(f"{self.name} must be {where}")
        if len(self.arg_names) != len(self.body.args):
            raise CompileError(f"@{self.sym_name} needs one name for each argument")
        if list(self.result_types) != list(self.yielded_types):
            raise CompileError(f"the results of @{self.sym_name} must have the types that it yields")
        self.checked_attrs(get_attrs(self))


class Function(BodyOp):
    """A top-level op. Its attributes `exact`, `bounds` and `nonnegative` hold the facts for all inside.

    `target`, `backend` and `mainloop` say what it is compiled for. The `set-target` pass writes them.
    One that another has `called` is not the file's default entry. With `skip_ungrouped_rows`, the caller
    uses nothing that follows from rows past a grouped matmul's last end.
    """

    attrs: ClassVar[Mapping[str, Kind]] = {
        "exact": list_of(DIM).optional(),
        "bounds": dict_of(SIZE).optional(),
        "nonnegative": list_of(DIM).optional(),
        "called": BOOL.optional(False),
        "skip_ungrouped_rows": BOOL.optional(False),
        "target": STRING.optional(),
        "backend": one_of("cutedsl", "evt").optional(),
        "mainloop": one_of(*MAINLOOPS).optional(),
    }
    traits = traits_def(NoTerminator(), IsolatedFromAbove())

    @property
    def facts(self) -> Facts:
        return _facts(*map(self.attributes.get, ("exact", "bounds", "nonnegative")))

    @facts.setter
    def facts(self, facts: Facts) -> None:
        set_attr(self, "exact", facts.exact or None)
        set_attr(self, "bounds", facts.bounds or None)
        set_attr(self, "nonnegative", facts.nonnegative or None)

    def quotients(self) -> Iterable[Dim]:
        """Dimensions that must be whole though no type spells them. The parser records them."""
        return ()


@lru_cache(maxsize=256)
def _facts(exact: Attribute | None, bounds: Attribute | None, nonnegative: Attribute | None) -> Facts:
    quotients, differences = (
        () if each is None else tuple(map(Dim.of, to_python(each))) for each in (exact, nonnegative)
    )
    return Facts(quotients, {} if bounds is None else to_python(bounds)).with_nonnegative(differences)


def margins_of(function: Function) -> Iterator[Dim]:
    """All that must not be negative in a call: the sizes in its types, and its ops' margins."""
    ops = [op for op in function.walk() if isinstance(op, Op)]
    for value in (*function.body.args, *(result for op in ops for result in op.results)):
        yield from type_of(value).shape
    for op in ops:
        yield from op.margins()


def function_of(node: Operation | Block | None) -> Function | None:
    """The function that is or holds `node`."""
    while node is not None and not isinstance(node, Function):
        node = node.parent_op()
    return node

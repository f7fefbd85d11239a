"""The op classes behind the one syntax that every dialect shares.

A dialect subclasses them and lists its ops in `registry.py`. The parser and the printer need nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import IsolatedFromAbove, NoTerminator

from .attributes import get_attr, get_attrs, set_attr, to_attribute, to_python
from .diagnostics import CompileError, error, located
from .dims import Dim, Facts
from .types import Element, ValueType, type_of

MANY = 1 << 31
"""The end of an `arity` range with no limit."""


@dataclass(frozen=True)
class Kind:
    """What an attribute may hold. It must be present unless made `optional`."""

    description: str
    accepts: Callable[[Any], bool]
    required: bool = True
    default: Any = None

    def optional(self, default: Any = None) -> Kind:
        return replace(self, required=False, default=default)


ANY = Kind("any value", lambda value: True)
BOOL = Kind("true or false", lambda value: type(value) is bool)
INT = Kind("an integer", lambda value: type(value) is int)
SIZE = Kind("a non-negative integer", lambda value: type(value) is int and value >= 0)
NUMBER = Kind("a number", lambda value: isinstance(value, int | float))
STRING = Kind("a string", lambda value: isinstance(value, str))
ELEMENT = Kind("an element type", lambda value: isinstance(value, Element))
DIM = Kind("a dimension", lambda value: isinstance(value, Dim) or SIZE.accepts(value))


def one_of(*words: str) -> Kind:
    choices = ", ".join(f'"{word}"' for word in words)
    return Kind(choices if len(words) == 1 else f"one of {choices}", lambda value: value in words)


def list_of(item: Kind) -> Kind:
    return Kind(
        f"a list, each item {item.description}",
        lambda value: isinstance(value, tuple) and all(map(item.accepts, value)),
    )


def dict_of(item: Kind) -> Kind:
    return Kind(
        f"a dictionary, each value {item.description}",
        lambda value: isinstance(value, dict) and all(map(item.accepts, value.values())),
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Op(Operation):
    """An op with declared attributes. `notes` names further ones that may hold anything."""

    attrs: ClassVar[Mapping[str, Kind]] = {}
    notes: ClassVar[frozenset[str]] = frozenset()
    traits = traits_def()

    @property
    def mnemonic(self) -> str:
        """The name without its dialect."""
        return self.name.partition(".")[2]

    def attr(self, name: str) -> Any:
        """A declared attribute, or its default."""
        return get_attr(self, name, self.attrs[name].default)

    @classmethod
    def checked_attrs(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every declared attribute, with defaults filled in."""
        for name in given:
            if name not in cls.attrs and name not in cls.notes:
                known = ", ".join(cls.attrs) or "none"
                raise CompileError(f"{cls.name} has no attribute {name!r}; it takes {known}")
        for name, kind in cls.attrs.items():
            if name not in given and kind.required:
                raise CompileError(f"{cls.name} needs the attribute '{name}': {kind.description}")
            if name in given and not kind.accepts(given[name]):
                raise CompileError(f"attribute '{name}' of {cls.name} must be {kind.description}")
        return {name: given.get(name, kind.default) for name, kind in cls.attrs.items()}

    def check(self) -> None:
        """Raises CompileError for a fault that attribute kinds and inference cannot see."""


@dataclass(frozen=True)
class Signature:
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
    def infer(cls, given: Signature) -> Sequence[ValueType]:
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
        given = Signature(tuple(map(type_of, operands)), attrs, written, count, facts)
        results = tuple(each.simplified(facts) for each in cls.infer(given))
        if count not in (None, len(results)):
            raise CompileError(f"{cls.name} gives {counted(len(results), 'result')}, not {count}")
        for inferred, stated in zip(results, written or (), strict=False):
            if inferred != stated:
                raise CompileError(f"{cls.name} gives {inferred}, but {stated} is written")
        return results

    def verify_(self) -> None:
        function = function_of(self)
        if function is None:
            raise error(self, f"{self.name} must be inside a function")
        with located(self):
            written = tuple(map(type_of, self.results))
            self._result_types(self.operands, self.attributes, written, None, function.facts)
            self.check()


class BodyOp(Op):
    """`dialect.op @name(%arg: type, ...) attributes {...} {`. The body sees the values around it."""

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
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def sym_name(self) -> str:
        return to_python(self.properties["sym_name"])

    @property
    def arg_names(self) -> tuple[str, ...]:
        """The arguments' names as written, without the `%`."""
        return to_python(self.properties["arg_names"])

    def verify_(self) -> None:
        with located(self):
            if isinstance(self, Function) == (function_of(self.parent) is not None):
                where = "at the top level" if isinstance(self, Function) else "inside a function"
                raise CompileError(f"{self.name} must be {where}")
            if len(self.arg_names) != len(self.body.args):
                raise CompileError(f"@{self.sym_name} needs one name for each argument")
            self.checked_attrs(get_attrs(self))
            self.check()


class Function(BodyOp):
    """A top-level op. Its attributes `exact` and `bounds` hold the facts for everything inside."""

    attrs: ClassVar[Mapping[str, Kind]] = {
        "exact": list_of(DIM).optional(),
        "bounds": dict_of(SIZE).optional(),
    }
    traits = traits_def(NoTerminator(), IsolatedFromAbove())

    @property
    def facts(self) -> Facts:
        return _facts(self.attributes.get("exact"), self.attributes.get("bounds"))

    @facts.setter
    def facts(self, facts: Facts) -> None:
        set_attr(self, "exact", facts.exact or None)
        set_attr(self, "bounds", facts.bounds or None)

    def quotients(self) -> Iterable[Dim]:
        """Dimensions that must be whole though no type spells them. The parser records them."""
        return ()


@lru_cache(maxsize=256)
def _facts(exact: Attribute | None, bounds: Attribute | None) -> Facts:
    quotients = () if exact is None else tuple(map(Dim.of, to_python(exact)))
    return Facts(quotients, {} if bounds is None else to_python(bounds))


def function_of(node: Operation | Block | None) -> Function | None:
    """The function that is or holds `node`."""
    while node is not None and not isinstance(node, Function):
        node = node.parent_op()
    return node

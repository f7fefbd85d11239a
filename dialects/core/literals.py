"""The values that the leaves of a syntax tree spell: numbers, dimensions, types and attributes."""

import json
import math
from functools import cache
from importlib import resources
from typing import Any, TypeAlias

from lark import Lark, Token, UnexpectedInput
from xdsl.parser import AttrParser

from .diagnostics import CompileError
from .dims import Dim, Sum, total
from .factors import Computed, TileNumber
from .index import IndexAttr, Term
from .records import RECORDS
from .types import Element, ScalarType, TensorType, ValueType

_MAX_FACTORS = 16
_MAX_DIGITS = 20


Node: TypeAlias = Any
"""A lark tree or token. The grammar fixes which, and its children."""


class TokenError(Exception):
    """A fault at a token, whose file and line text the caller knows."""

    def __init__(self, token: Token, message: str) -> None:
        super().__init__(message)
        self.token = token
        self.message = message


def literal_grammar() -> str:
    return resources.files(__package__ or "").joinpath("literals.lark").read_text(encoding="utf-8")


@cache
def _quoted_grammar() -> Lark:
    return Lark("quoted: _value\n" + literal_grammar(), parser="lalr", start="quoted")


def read_quoted(parser: AttrParser, template: str = "{}") -> Any:
    """A literal in MLIR's generic form, where it stands in a string: MLIR's lexer has no `/`."""
    with parser.in_angle_brackets():
        text = template.format(parser.parse_str_literal())
        try:
            return _read_value(_quoted_grammar().parse(text).children[0])
        except UnexpectedInput:
            parser.raise_error(f"cannot read {text!r}")
        except (TokenError, CompileError) as fault:
            parser.raise_error(fault.message)


def read_number(token: Token) -> int | float:
    if token.type == "FLOAT":
        number = float(token)
        if math.isinf(number) and not token.endswith("inf"):
            raise TokenError(token, "this number is too large; write inf for infinity")
        return number
    if token.type == "HEX":  # 16 digits are an i64's bits
        if not -(1 << 63) <= (number := int(token, 16)) < 1 << 64:
            raise TokenError(token, "this integer does not fit 64 bits")
        return number - (1 << 64) * (number >= 1 << 63)
    if len(token) > _MAX_DIGITS or not -(1 << 63) <= int(token) < 1 << 63:
        raise TokenError(token, "this integer does not fit i64")
    return int(token)


def read_type(node: Node, quotients: list[Dim]) -> ValueType:
    """A type. The exact quotients in it, even those that cancel, are added to `quotients`."""
    if isinstance(node, Token):
        return ScalarType.of(_read_element(node))
    *dims, element = node.children
    return TensorType.of(_read_element(element), [_read_dim(dim, quotients) for dim in dims])


def read_dictionary(node: Node) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for entry in node.children if node else ():
        token, value = entry.children
        key = _read_value(token)
        if key in entries:
            raise TokenError(token, f"{key!r} is given twice")
        entries[key] = _read_value(value)
    return entries


def check_size(dim: Dim, at: Token) -> Dim:
    """Keeps a dimension within 64-bit arithmetic, and each step on it within constant time."""
    coefficient, atoms = dim.factored()
    divisors = [atom[1] for atom in atoms if isinstance(atom, tuple)]
    for terms in (atom.added + atom.subtracted for atom in atoms if isinstance(atom, Sum)):
        for term in terms:
            check_size(term, at)
    if max(coefficient.numerator, coefficient.denominator, *divisors) >> 63:
        raise TokenError(at, "this dimension does not fit i64")
    if len(atoms) > _MAX_FACTORS:
        raise TokenError(at, f"a dimension has at most {_MAX_FACTORS} factors")
    return dim


def _read_value(node: Node) -> Any:
    match getattr(node, "data", None) or node.type:
        case "KEY":
            return str(node)
        case "STRING":
            try:
                return json.loads(node, strict=False)
            except json.JSONDecodeError:
                raise TokenError(node, "this string has an unknown escape") from None
        case "FLOAT" | "NEGATIVE" | "HEX":
            return read_number(node)
        case "WORD" if node in ("true", "false"):
            return node == "true"
        case "WORD" if node not in Element.__members__:
            raise TokenError(node, f"'{node}' is not a value; a string needs quotes")
        case "dim":
            return _read_dim(node, [])
        case "list":
            return tuple(map(_read_value, node.children))
        case "dictionary":
            return read_dictionary(node)
        case "index":
            return IndexAttr(
                tuple(tuple(map(_read_term, axis.children)) for axis in node.children[1].children)
            )
        case "record":
            return _read_record(*node.children)
        case _:
            return read_type(node, [])


def _read_record(name: Token, fields: Node) -> Any:
    if name[1:] not in RECORDS:
        raise TokenError(name, f"unknown attribute '{name}'")
    try:
        return RECORDS[name[1:]].of(**read_dictionary(fields))
    except CompileError as fault:
        raise TokenError(name, fault.message) from None


def _read_term(node: Node) -> Term:
    source, step, size = node.children
    sizes = Dim.of(1) if step is None else _read_dim(step, []), None if size is None else _read_dim(size, [])
    match [read_number(token) if token.type == "INT" else str(token) for token in source.children]:
        case [constant_or_name]:
            return Term(constant_or_name, *sizes)
        case ["tile", str(axis)]:
            return Term(TileNumber(axis), *sizes)
        case ["operand", int(number)]:
            return Term(Computed(number), *sizes)
        case _:
            raise TokenError(source.children[0], "expected tile(m), tile(n), or operand(0) and so on")


def _read_element(token: Token) -> Element:
    if token not in Element.__members__:
        raise TokenError(
            token, f"unknown element type '{token}'; the types are {', '.join(Element.__members__)}"
        )
    return Element[token]


def _read_divisor(token: Token) -> int:
    divisor = int(read_number(token))
    if divisor == 0:
        raise TokenError(token, "a divisor must be positive")
    return divisor


def _read_dim(node: Node, quotients: list[Dim]) -> Dim:
    if isinstance(node, Token):
        return Dim.of(str(node) if node.type == "NAME" else int(read_number(node)))
    first, *rest = node.children
    dim = _read_dim(first, quotients)
    if node.data == "ceildiv":
        return check_size(dim.ceildiv(_read_divisor(rest[0])), rest[0])
    if node.data == "dim":
        return _read_sum(dim, rest, quotients) if rest else dim
    for operator, operand in zip(rest[::2], rest[1::2], strict=True):
        if operator.type == "TIMES":
            dim = check_size(dim * _read_dim(operand, quotients), operator)
            continue
        divisor = _read_divisor(operand)
        if (dim.literal or 0) % divisor:
            raise TokenError(operator, f"{dim} is not a multiple of {divisor}; use ceildiv to round up")
        dim = check_size(dim / divisor, operator)
        quotients.append(dim)
    return dim


def _read_sum(first: Dim, rest: list[Node], quotients: list[Dim]) -> Dim:
    sides: dict[str, list[Dim]] = {"PLUS": [first], "MINUS": []}
    for operator, operand in zip(rest[::2], rest[1::2], strict=True):
        sides[operator.type].append(_read_dim(operand, quotients))
    try:
        return check_size(total(*sides.values()), rest[0])
    except ValueError as fault:
        raise TokenError(rest[0], str(fault)) from None

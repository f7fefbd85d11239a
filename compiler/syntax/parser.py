"""Text to verified IR. Nothing here knows one op from another, but for numbers becoming constants."""

import difflib
import os
import re
from collections import ChainMap
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from lark import Token
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...dialects.core.diagnostics import CompileError, Position, error, located
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.literals import check_size, read_dictionary, read_number, read_type
from ...dialects.core.ops import BodyOp, Function, PlainOp, counted
from ...dialects.core.types import ValueType, type_of
from ...dialects.epi import ConstantOp, FuncOp
from ...dialects.registry import DIALECTS
from ...passes.verify import verify
from .generic import is_generic, parse_generic
from .migrations import RENAMED_OPS, upgraded
from .source import MAX_BYTES, Node, Source, TokenError

_MAX_QUOTIENTS = 64
_LIKE_A_PATH = re.compile(r"(?!\s*//)[^{}\n]*(\.mlir|/[^{}\s]*)|(?!epi\.|tile\.)[\w-]+\.\w+")

_Scope = ChainMap[str, SSAValue]


def parse(source: str | os.PathLike[str], name: str = "<input>", first_line: int = 1) -> ModuleOp:
    """Parses and verifies a file, or text that diagnostics place in `name`. Raises CompileError."""
    if isinstance(source, os.PathLike):
        source, name = read_source(Path(source)), str(Path(source))
    elif not isinstance(source, str):
        raise TypeError(f"parse needs a program's text or a Path, got {type(source).__name__}")
    elif name == "<input>" and _is_path(source):
        advice = f"a string is taken as a program's text; to read a file, pass Path({source!r})"
        raise CompileError(advice, Position(name, first_line, 1, source))
    text = Source(source, name, first_line)
    if is_generic(text.text):
        verify(module := parse_generic(text))
        return module
    try:
        module = ModuleOp([_FunctionBuilder(text).build(node) for node in text.tree().children])
    except TokenError as fault:
        raise CompileError(fault.message, text.position(fault.token)) from None
    verify(module)
    return module


def _is_path(text: str) -> bool:
    """No program is. The file system is not asked, because the text may come from anyone."""
    return len(text) < 4096 and _LIKE_A_PATH.fullmatch(text) is not None


def read_source(path: Path) -> str:
    """The text of a file, or enough of it to show that it is too long."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as fault:
        raise CompileError(f"cannot read {path}: {fault.strerror}") from None


def require_module(user: str, module: object) -> None:
    if not isinstance(module, ModuleOp):
        raise TypeError(f"{user} needs a module, as parse gives, got {type(module).__name__}")


def entry_function(module: ModuleOp, entry: str | None = None) -> Function:
    """The function named `entry`, or the only one."""
    functions = {op.sym_name: op for op in module.ops if isinstance(op, Function)}
    listed = ", ".join(f"@{name}" for name in functions)
    if not functions:
        raise CompileError("the program has no function")
    if entry is None and len(functions) > 1:
        raise CompileError(f"the program has several functions; pick an entry among {listed}")
    name = next(iter(functions)) if entry is None else entry.removeprefix("@")
    if name not in functions:
        raise CompileError(f"the program has no function @{name}; it has {listed}")
    return functions[name]


@cache
def _op_classes() -> dict[str, type]:
    return {op.name: op for dialect in DIALECTS for op in dialect.operations}


def _op_class(token: Token) -> type:
    classes = _op_classes()
    if token in RENAMED_OPS:
        return classes[RENAMED_OPS[token]]
    if token not in classes:
        close = difflib.get_close_matches(token[:64] if "." in token else f"epi.{token[:64]}", classes, n=1)
        raise TokenError(
            token, f"unknown op '{token}'" + "".join(f"; did you mean {name}?" for name in close)
        )
    return classes[token]


class _StaleTypes(Exception):
    """A new fact simplifies a type that the function already uses."""


class _FunctionBuilder:
    """Builds one function, and gathers its exact quotients.

    Written quotients are known before the first op. One that inference finds, as `split` does, may make
    an earlier `ceildiv` exact; the build then starts over.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._facts = Facts()
        self._dims: set[Dim] = set()

    def build(self, node: Node) -> Function:
        name = node.children[1]
        if not issubclass(_op_class(name), Function):
            raise TokenError(name, f"{name} must be inside a function")
        if node.data != "body_op":
            raise self._needs_body(name)
        declared = self._header(node).facts
        self._facts = Facts((), declared.bounds)
        quotients = list(declared.exact)
        for holder in node.iter_subtrees_topdown():
            if holder.data in ("types", "argument"):
                for written in holder.children[holder.data == "argument" :]:
                    read_type(written, quotients)
        self._require(quotients, name)
        while True:
            self._dims.clear()
            try:
                function = self._body_op(node, ChainMap())
                self._require(function.quotients(), name)
            except _StaleTypes:
                continue
            function.facts = self._facts
            return function

    def _require(self, quotients: Iterable[Dim], at: Token) -> None:
        for quotient in quotients:
            facts = self._facts.with_exact([quotient])
            if facts is self._facts:
                continue
            if len(facts.exact) > _MAX_QUOTIENTS:
                raise TokenError(at, f"a function has at most {_MAX_QUOTIENTS} different exact quotients")
            for dim in facts.exact:
                check_size(dim, at)
            self._facts = facts
            if any(facts.simplify(dim) != dim for dim in self._dims):
                raise _StaleTypes

    def _type(self, node: Node) -> ValueType:
        return read_type(node, []).simplified(self._facts)

    @staticmethod
    def _needs_body(name: Token) -> TokenError:
        return TokenError(name, f"{name} is written '{name} @name(arguments) {{ ... }}'")

    def _header(self, node: Node) -> Any:
        _, name, symbol, arguments, attributes, _ = node.children
        cls = _op_class(name)
        if not issubclass(cls, BodyOp):
            raise TokenError(name, f"{name} has no body")
        typed = [(each.children[0][1:], self._type(each.children[1])) for each in arguments.children]
        location = self._source.position(name).location()
        with located(location):
            attrs = upgraded(cls, read_dictionary(attributes))
        return cls.build(symbol[1:], typed, attrs, location=location)

    def _body_op(self, node: Node, outer: _Scope) -> Any:
        op, scope = self._header(node), outer.new_child()
        results, name, _, arguments, _, body = node.children
        self._define([each.children[0] for each in arguments.children], op.body.args, scope)
        for child in body.children:
            if child.data == "body_op":
                op.body.add_op(self._body_op(child, scope))
            else:
                self._plain_op(child, op.body, scope)
        op, names = op.finished(), results.children if results else []
        if len(names) != len(op.results):
            raise TokenError(name, f"{name} gives {counted(len(op.results), 'result')}, not {len(names)}")
        self._define(names, op.results, outer)
        return op

    def _plain_op(self, node: Node, block: Block, scope: _Scope) -> None:
        results, name, operands, attributes, types = node.children
        cls = _op_class(name)
        if not issubclass(cls, PlainOp):
            raise self._needs_body(name)
        names = results.children if results else []
        location = self._source.position(name).location()
        with located(location):
            attrs = upgraded(cls, read_dictionary(attributes))
        op = cls.build(
            [self._operand(token, block, scope) for token in (operands.children if operands else ())],
            attrs,
            [self._type(each) for each in types.children] if types else None,
            location=location,
            count=len(names),
            facts=self._facts,
        )
        block.add_op(op)
        self._define(names, op.results, scope)

    def _operand(self, token: Token, block: Block, scope: _Scope) -> SSAValue:
        if token.type == "VALUE":
            if token not in scope:
                raise TokenError(token, f"{token} is not defined")
            return scope[token]
        location = self._source.position(token).location()
        constant = ConstantOp.build([], {"value": read_number(token)}, location=location, facts=self._facts)
        block.add_op(constant)
        return constant.result

    def _define(self, names: Iterable[Token], values: Iterable[SSAValue], scope: _Scope) -> None:
        for name, value in zip(names, values, strict=True):
            if name in scope:
                raise TokenError(name, f"{name} is already defined")
            scope[name] = value
            value.name_hint = name[1:] if SSAValue.is_valid_name(name[1:]) else None
            for dim in type_of(value).shape:
                if dim not in self._dims:
                    self._dims.add(check_size(dim, name))
                    self._require([dim], name)


def epi_function(module: ModuleOp, entry: str | None) -> FuncOp:
    function = entry_function(module, entry)
    if not isinstance(function, FuncOp):
        raise error(function, f"expected an epi.func, but @{function.sym_name} is a {function.name}")
    return function

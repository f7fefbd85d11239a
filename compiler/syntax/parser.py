"""Text to verified IR. Nothing here knows one op from another, but for constants and calls."""

import difflib
import os
import re
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lark import Token
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ...dialects.core.attributes import set_attr
from ...dialects.core.diagnostics import CompileError, Position, error, located
from ...dialects.core.dims import Dim, Facts
from ...dialects.core.kinds import STRING, checked
from ...dialects.core.literals import check_size, read_dictionary, read_number, read_type
from ...dialects.core.ops import BodyOp, Function, PlainOp, counted, margins_of
from ...dialects.core.types import ValueType, type_of
from ...dialects.epi import ConstantOp, FuncOp
from ...dialects.registry import DIALECTS
from ...passes.verify import verify
from .calls import CALL, Call
from .generic import is_generic, parse_generic
from .migrations import RENAMED_OPS, upgraded
from .source import MAX_BYTES, MAX_OPS, Node, Source, TokenError

_MAX_QUOTIENTS = 64
_LEAST_LIKENESS = 0.8
_MAX_CALL_DEPTH = 32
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
        module = _ModuleBuilder(text).build()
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
    """The function named `entry`, or the only one that no other calls."""
    functions = {op.sym_name: op for op in module.ops if isinstance(op, Function)}
    listed = ", ".join(f"@{name}" for name in functions)
    if not functions:
        raise CompileError("the program has no function")
    uncalled = [name for name, each in functions.items() if not each.attr("called")] or list(functions)
    if entry is None and len(uncalled) > 1:
        raise CompileError(f"the program has several functions; pick an entry among {listed}")
    name = uncalled[0] if entry is None else entry.removeprefix("@")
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
        dialect, _, mnemonic = token[:64].rpartition(".")
        names = [*classes, CALL]
        same = [name for name in names if name.partition(".")[2] == mnemonic]
        own = [name.partition(".")[2] for name in names if name.startswith(f"{dialect or 'epi'}.")]
        alike = difflib.get_close_matches(mnemonic, own, n=1, cutoff=_LEAST_LIKENESS)
        close = same[:1] or [f"{dialect or 'epi'}.{each}" for each in alike]
        raise TokenError(
            token, f"unknown op '{token}'" + "".join(f"; did you mean {each}?" for each in close)
        )
    return classes[token]


class _StaleTypes(Exception):
    """A new fact simplifies a type that the function already uses."""


class _ModuleBuilder:
    """Builds each function once: in the file's order, or earlier if one before it calls it."""

    def __init__(self, source: Source) -> None:
        self.source, self._nodes = source, source.tree().children
        self._places = {
            node.children[2][1:]: place for place, node in enumerate(self._nodes) if node.data == "body_op"
        }
        self._built: dict[int, Function] = {}
        self._open: list[int] = []
        self._inlined_ops = 0

    def build(self) -> ModuleOp:
        return ModuleOp([self._function(place) for place in range(len(self._nodes))])

    def _function(self, place: int) -> Function:
        if place not in self._built:
            self._open.append(place)
            self._built[place] = _FunctionBuilder(self).build(self._nodes[place])
            self._open.pop()
        return self._built[place]

    def callee(self, name: str) -> Function:
        """Raises CompileError."""
        if (place := self._places.get(name.removeprefix("@"))) is None:
            raise CompileError(f"the program has no function @{name.removeprefix('@')}")
        if place in self._open:
            cycle = [
                self._nodes[each].children[2] for each in (*self._open[self._open.index(place) :], place)
            ]
            raise CompileError(f"a call is inlined, so it cannot be recursive: {' calls '.join(cycle)}")
        if len(self._open) >= _MAX_CALL_DEPTH:
            raise CompileError(f"calls nest at most {_MAX_CALL_DEPTH} deep")
        if not (function := self._function(place)).attr("called"):
            verify(alone := ModuleOp([function]))
            alone.body.block.detach_op(function)
            set_attr(function, "called", True)
        self._inlined_ops += len(function.body.ops)
        if self._inlined_ops > MAX_OPS:
            raise CompileError(f"the calls of a file inline at most {MAX_OPS:,} ops")
        return function


class _FunctionBuilder:
    """Builds one function, and gathers its exact quotients.

    Written quotients are known before the first op. One that inference finds, as `split` does, may make
    an earlier `ceildiv` exact; the build then starts over.
    """

    def __init__(self, module: _ModuleBuilder) -> None:
        self._module, self._source = module, module.source
        self._facts = Facts()
        self._dims: set[Dim] = set()

    def build(self, node: Node) -> Function:
        name = node.children[1]
        if not issubclass(_op_class(name), Function):
            raise TokenError(name, f"{name} must be inside a function")
        if node.data != "body_op":
            raise self._needs_body(name)
        declared = self._header(node).facts
        self._facts = replace(declared, exact=())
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
            function.facts = self._facts.with_nonnegative(margins_of(function))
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
        if name == CALL:
            return self._call(node, block, scope)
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
        self._require(op.margins(), name)
        self._define(names, op.results, scope)

    def _call(self, node: Node, block: Block, scope: _Scope) -> None:
        results, name, tokens, attributes, types = node.children
        operands = [self._operand(token, block, scope) for token in (tokens.children if tokens else ())]
        names = results.children if results else []
        with located(self._source.position(name).location()):
            attrs = checked(CALL, "attribute", {"callee": STRING}, read_dictionary(attributes))
            call = Call.of(self._module.callee(attrs["callee"]), operands)
            self._require(call.quotients, name)
            bounds = dict(self._facts.bounds)
            bounds |= {size: min(bound, bounds.get(size, bound)) for size, bound in call.bounds.items()}
            self._facts = replace(self._facts, bounds=bounds).with_nonnegative(call.margins)
            ops, values = call.inlined(operands, self._facts)
            if len(values) != len(names):
                given = counted(len(values), "result")
                raise CompileError(f"@{call.callee.sym_name} gives {given}, not {len(names)}")
            if types and [self._type(each) for each in types.children] != [each.type for each in values]:
                raise CompileError(f"this call gives {', '.join(str(each.type) for each in values)}")
        block.add_ops(ops)
        for op in ops:
            for value in op.results:
                self._note_dims(value, name)
        hints = [each.name_hint for each in operands]
        self._define(names, values, scope)
        for operand, hint in zip(operands, hints, strict=True):  # a callee may return one as it is
            operand.name_hint = hint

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
            self._note_dims(value, name)

    def _note_dims(self, value: SSAValue, at: Token) -> None:
        for dim in type_of(value).shape:
            if dim not in self._dims:
                self._dims.add(check_size(dim, at))
                self._require([dim], at)


def epi_function(module: ModuleOp, entry: str | None) -> FuncOp:
    function = entry_function(module, entry)
    if not isinstance(function, FuncOp):
        raise error(function, f"expected an epi.func, but @{function.sym_name} is a {function.name}")
    return function

"""Pass pipelines: their text, and running them."""

import dataclasses
import difflib
import json
import types
import typing
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from lark import Lark, Token, UnexpectedInput, UnexpectedToken
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.passes import ModulePass

from ..dialects.diagnostics import CompileError, Position
from ..dialects.registry import DIALECTS
from ..dialects.verify import verify
from ..passes.registry import PASSES
from .syntax import Node, TokenError

_GRAMMAR = r"""
start: _passes? | "builtin.module" "(" _passes? ")"
_passes: invocation ("," invocation)*
invocation: WORD ("{" (option ","?)* "}")?
option: WORD "=" (WORD | STRING)
WORD: /[^\s,={}()"]+/
STRING: /"[^"\\]*(\\.[^"\\]*)*"/
%ignore /\s+/
"""
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", type(None): "none"}

Pipeline = str | ModulePass | Iterable[str | ModulePass]


def run_pipeline(
    module: ModuleOp, pipeline: Pipeline, after: Callable[[ModulePass], None] | None = None
) -> None:
    """Runs passes in place, verifying the module after each and then calling `after`.

    A pipeline is text such as `"builtin.module(canonicalize,cse)"`, an xDSL pass, or a list of those.
    """
    items = [pipeline] if isinstance(pipeline, str | ModulePass) else pipeline
    passes = [each for item in items for each in (parse_pipeline(item) if isinstance(item, str) else [item])]
    context = Context()
    for dialect in (Builtin, *DIALECTS):
        context.load_dialect(dialect)
    for each in passes:
        each.apply(context, module)
        try:
            verify(module)
        except CompileError as fault:
            raise CompileError(f"pass {each.name} left invalid IR: {fault.message}", fault.position) from None
        if after:
            after(each)


def parse_pipeline(text: str) -> list[ModulePass]:
    """The passes that `a,b{x=1, y="s"}` names."""
    try:
        tree: Node = _parser().parse(text)
        return [_instantiate(*node.children) for node in tree.children]
    except UnexpectedInput as fault:
        ended = isinstance(fault, UnexpectedToken) and fault.token.type == "$END"
        at, message = (
            fault,
            "the pipeline ends too soon" if ended else "the pipeline cannot be read from here",
        )
    except TokenError as fault:
        at, message = fault.token, fault.message
    line = at.line or 1
    raise CompileError(message, Position("<pipeline>", line, at.column or 1, text.split("\n")[line - 1]))


@cache
def _parser() -> Any:
    return Lark(_GRAMMAR, parser="lalr")


def _instantiate(name: Token, *options: Node) -> ModulePass:
    if name not in PASSES:
        close = difflib.get_close_matches(name, PASSES, n=1)
        raise TokenError(
            name, f"unknown pass '{name}'" + "".join(f"; did you mean {each}?" for each in close)
        )
    cls = PASSES[name]
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    hints = typing.get_type_hints(cls)
    values: dict[str, Any] = {}
    for option in options:
        key, token = option.children
        field = key.replace("-", "_")
        if field not in fields:
            raise TokenError(key, f"{name} has no option '{key}'; it takes {', '.join(fields) or 'none'}")
        if field in values:
            raise TokenError(key, f"option '{key}' is given twice")
        values[field] = _option_value(key, token, hints[field])
    for field in fields.values():
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise TokenError(name, f"{name} needs the option '{field.name}'")
    try:
        return cls(**values)
    except ValueError as fault:
        raise TokenError(name, f"{name}: {fault}") from None


def _option_value(key: str, token: Token, hint: Any) -> Any:
    """The first reading of `token` that the field's type allows. A bare word is also a string."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    choices = [each for option in options if typing.get_origin(option) is Literal for each in option.__args__]
    try:
        readings = [json.loads("null" if token == "none" else token)]
    except (ValueError, RecursionError):
        readings = []
    if token.type == "WORD":
        readings.append(str(token))
    for value in readings:
        if type(value) in options or any(type(each) is type(value) and each == value for each in choices):
            return value
        if type(value) is int and float in options:
            return float(token)
    wanted = [*map(json.dumps, choices), *(_KINDS[option] for option in options if option in _KINDS)]
    raise TokenError(token, f"option '{key}' must be {' or '.join(wanted)}, not {token}")

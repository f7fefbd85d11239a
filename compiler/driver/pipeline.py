"""Pass pipelines: their text, and running them."""

import dataclasses
import difflib
import json
import types
import typing
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Literal

from lark import Lark, Token, UnexpectedInput, UnexpectedToken
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.core.diagnostics import CompileError, Position
from ...dialects.registry import context
from ...dialects.tile.attributes import SCHEDULE_ALIASES
from ...passes.registry import PASSES
from ...passes.rewriting import epi_functions
from ...passes.schedule.select_schedule import SelectSchedule
from ...passes.set_target import SetTarget
from ...passes.verify import verify
from ..syntax.parser import require_module
from ..syntax.source import Node, TokenError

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


class CompoundPass(ModulePass):
    """A name for a list of passes."""

    @abstractmethod
    def passes_for(self, module: ModuleOp) -> Sequence[ModulePass] | None:
        """The passes to run in its place, or None if `apply` must do the work."""


def run_pipeline(
    module: ModuleOp, pipeline: Pipeline, after: Callable[[ModulePass], None] | None = None
) -> None:
    """Runs passes in place, verifying the module after each and then calling `after`.

    A pipeline is text such as `"builtin.module(canonicalize,cse)"`, an xDSL pass, or a list of those.
    """
    require_module("run_pipeline", module)
    items = [pipeline] if isinstance(pipeline, str | ModulePass) else pipeline
    passes = [each for item in items for each in (parse_pipeline(item) if isinstance(item, str) else [item])]
    _hoist_target(module, passes)
    run_passes(module, passes, after)


def run_passes(
    module: ModuleOp, passes: Iterable[ModulePass], after: Callable[[ModulePass], None] | None = None
) -> None:
    for each in passes:
        if isinstance(each, CompoundPass) and (steps := each.passes_for(module)) is not None:
            run_passes(module, steps, after)
            continue
        each.apply(context(), module)
        try:
            verify(module)
        except CompileError as fault:
            raise CompileError(f"pass {each.name} left invalid IR: {fault.message}", fault.position) from None
        if after:
            after(each)


def _hoist_target(module: ModuleOp, passes: Sequence[ModulePass]) -> None:
    """A target that `select-schedule` names holds from the start, so that fusion knows it too."""
    first = next((each for each in passes if isinstance(each, SetTarget | SelectSchedule)), None)
    if (
        isinstance(first, SelectSchedule)
        and not isinstance(first, CompoundPass)
        and first.set_target != SetTarget()
    ):
        for function in epi_functions(module):
            first.set_target.record(function)


def registered_passes() -> dict[str, type[ModulePass]]:
    from .compile_pass import CompilePass  # which runs pipelines itself

    return {**PASSES, CompilePass.name: CompilePass}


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
    passes = registered_passes()
    if name not in passes:
        close = difflib.get_close_matches(name, passes, n=1)
        raise TokenError(
            name, f"unknown pass '{name}'" + "".join(f"; did you mean {each}?" for each in close)
        )
    cls = passes[name]
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    hints = typing.get_type_hints(cls)
    values: dict[str, Any] = {}
    for option in options:
        key, token = option.children
        field = key.replace("-", "_")
        field = field if field in fields else SCHEDULE_ALIASES.get(field, field)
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

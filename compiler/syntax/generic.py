"""MLIR's generic form, through xDSL's own printer and parser."""

import io
import re

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from ...dialects.core.attributes import to_python
from ...dialects.core.diagnostics import CompileError, error, located, position_of
from ...dialects.core.kinds import Kind, checked, list_of
from ...dialects.core.ops import BodyOp
from ...dialects.registry import context
from .source import Source

_COMMENT_OR_STRING = re.compile(r'//.*|(?P<open>")(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*(?P<close>")?')
_NAME = Kind(
    "a string of letters, digits and _.$",
    lambda value: isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_.$]+", value) is not None,
)
_BODY_PROPERTIES = {"sym_name": _NAME, "arg_names": list_of(_NAME)}


def is_generic(text: str) -> bool:
    lines = (line.strip() for line in io.StringIO(text))
    first = next((line for line in lines if line and not line.startswith("//")), "")
    return first.startswith('"builtin.module"')


def print_generic(module: ModuleOp) -> str:
    text = io.StringIO()
    Printer(text, print_generic_format=True).print_op(module)
    return text.getvalue() + "\n"


def parse_generic(source: Source) -> ModuleOp:
    """The module, which is not yet verified. Raises CompileError."""
    _check_strings(source)
    parser = _LocatingParser(source)
    try:
        return parser.parse_module()
    except ParseError as fault:
        message, offset = fault.msg, fault.span.start
    except (ValueError, VerifyException) as fault:  # from the constructor of a builtin attribute
        message, offset = str(fault), parser.pos
    except RecursionError:
        message, offset = "brackets nest too deep", parser.pos
    raise CompileError(message, source.position_of_offset(offset))


def _check_strings(source: Source) -> None:
    """xDSL's lexer takes exponential time to give up on a string that it cannot read."""
    for found in _COMMENT_OR_STRING.finditer(source.text):
        if found["open"] and not found["close"]:
            escape = source.text.startswith("\\", found.end())
            fault = "has an unknown escape" if escape else "does not end on its line"
            raise CompileError(f"this string {fault}", source.position_of_offset(found.start()))


class _LocatingParser(Parser):
    """Gives each op that has no `loc` its place in the text."""

    def __init__(self, source: Source) -> None:
        super().__init__(context(), source.text)
        self._source = source

    def parse_operation(self) -> Operation:
        position = self._source.position_of_offset(self.pos)
        op = super().parse_operation()
        if position_of(op.location) is None:
            op.location = position.location()
        _check_form(op)
        return op


def _check_form(op: Operation) -> None:
    """The generic form gives any op regions, successors and properties, where fgc's own syntax cannot."""
    has_body = isinstance(op, BodyOp | ModuleOp)
    if [len(region.blocks) for region in op.regions] != [1] * has_body:
        raise error(op, f"{op.name} has {'one region of one block' if has_body else 'no regions'}")
    if op.successors or (has_body and op.operands):
        raise error(op, f"{op.name} has no {'successors' if op.successors else 'operands'}")
    properties = {name: to_python(value) for name, value in op.properties.items()}
    with located(op):
        checked(op.name, "property", _BODY_PROPERTIES if isinstance(op, BodyOp) else {}, properties)

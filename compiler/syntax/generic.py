"""MLIR's generic form, through xDSL's own printer and parser."""

import io

from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError

from ...dialects.core.diagnostics import CompileError
from ...dialects.registry import context
from .source import Source


def is_generic(text: str) -> bool:
    return text.lstrip().startswith('"builtin.module"')


def print_generic(module: ModuleOp) -> str:
    text = io.StringIO()
    Printer(text, print_generic_format=True).print_op(module)
    return text.getvalue() + "\n"


def parse_generic(source: Source) -> ModuleOp:
    try:
        return Parser(context(), source.text).parse_module()
    except ParseError as fault:
        raise CompileError(fault.msg, source.position_of_offset(fault.span.start)) from None

"""The embedded API."""

from ..dialects.core.diagnostics import CompileError as CompileError
from .driver.compile import compile as compile
from .driver.lowering import emitted_source as emitted_source
from .driver.pipeline import run_pipeline as run_pipeline
from .interpreter import interpret as interpret
from .syntax.parser import parse as parse
from .syntax.printer import print_ir as print_ir

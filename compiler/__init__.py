"""The embedded API."""

from ..dialects.diagnostics import CompileError as CompileError
from .compile import compile as compile
from .interpreter import interpret as interpret
from .lowering import emitted_source as emitted_source
from .parser import parse as parse
from .pipeline import run_pipeline as run_pipeline
from .printer import print_ir as print_ir

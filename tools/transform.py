"""Carries out a command line of `fgc-opt`."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from xdsl.passes import ModulePass

from .. import compiler
from ..compiler import CompileError, parse, print_ir, run_pipeline
from ..compiler.driver.pipeline import CompoundPass, parse_pipeline, registered_passes
from ..compiler.syntax.generic import print_generic
from ..compiler.syntax.parser import read_source
from ..compiler.syntax.source import MAX_BYTES, Source
from .expectations import mismatches
from .flags import SEPARATOR


def _pass_list() -> Iterator[str]:
    passes = registered_passes()
    width = max(map(len, passes))
    for name, cls in passes.items():
        summary = (cls.__doc__ or "").strip().partition("\n")[0]
        options = ", ".join(field.name.replace("_", "-") for field in fields(cls))
        yield f"{name:{width}}  {summary}{options and f' Options: {options}.'}\n"


def _parts(text: str, split: bool) -> Iterator[tuple[str, int]]:
    """Each part of the input, and the number of its first line."""
    line = 1
    for part in re.split(rf"(?m)^[ \t]*{SEPARATOR}[ \t\r]*$", text) if split else [text]:
        yield part, line
        line += part.count("\n")


def _transform(
    text: str, name: str, line: int, passes: Sequence[ModulePass], options: argparse.Namespace
) -> str:
    module, printed = parse(text, name, line), print_generic if options.print_op_generic else print_ir

    def after(done: ModulePass) -> None:
        print(f"// IR after {done.name}\n{printed(module)}", file=sys.stderr)

    run_pipeline(module, passes, after if options.print_ir_after_all else None)
    if passes and (isinstance(passes[-1], CompoundPass) or passes[-1].name.startswith("emit-")):
        return compiler.emitted_source(module)
    return printed(module)


def _write(text: str, output: str | None) -> None:
    if output is None or output == "-":
        sys.stdout.write(text)
        return
    try:
        Path(output).write_text(text, encoding="utf-8")
    except OSError as fault:
        raise CompileError(f"cannot write {output}: {fault.strerror}") from None


def _run(options: argparse.Namespace) -> list[CompileError]:
    passes = [each for pipeline in options.pass_pipeline for each in parse_pipeline(pipeline)]
    if options.file == "-":
        name, text = "<stdin>", sys.stdin.buffer.read(MAX_BYTES + 4).decode("utf-8-sig", errors="replace")
    else:
        name, text = options.file, read_source(Path(options.file))
    outputs: list[str] = []
    faults: list[CompileError] = []
    for part, line in _parts(Source(text, name).text, options.split_input_file):
        raised: list[CompileError] = []
        try:
            outputs.append(_transform(part, name, line, passes, options))
        except CompileError as fault:
            raised.append(fault)
        faults += mismatches(part, name, line, raised) if options.verify_diagnostics else raised
    if outputs or not faults:
        _write(f"\n{SEPARATOR}\n".join(outputs), options.output)
    return faults


def execute(options: argparse.Namespace) -> int:
    """Gives the exit status."""
    if options.list_passes:
        sys.stdout.writelines(_pass_list())
        return 0
    try:
        faults = _run(options)
    except CompileError as fault:
        faults = [fault]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0

"""`fgc`: run, build or explain a program."""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..compiler import CompileError, parse
from ..compiler.parser import entry_function
from ..compiler.sizes import checked_sizes


def _assignments(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    values = {name.strip(): value.strip() for name, _, value in pairs}
    if len(values) != len(pairs) or not all([*values, *values.values()]):
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE,... with each name once, got {text!r}")
    return values


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,30}", text) is not None


def parse_shape(text: str) -> dict[str, int]:
    """`M=512,N=1024` as a dictionary."""
    values = _assignments(text)
    if not all(map(_is_integer, values.values())):
        raise argparse.ArgumentTypeError(f"needs integer sizes, as in M=512,N=1024, got {text!r}")
    return {name: int(value) for name, value in values.items()}


def parse_schedule(text: str) -> dict[str, object]:
    """`tile_n=192,pingpong=true,row_reduce=split` as a dictionary."""
    return {
        name: int(value) if _is_integer(value) else {"true": True, "false": False}.get(value.lower(), value)
        for name, value in _assignments(text).items()
    }


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fgc", description="Compile GEMMs with fused epilogues.")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "run": "compile a program, run it on random inputs and check the results",
        "build": "compile a program, and save the kernel with a C library and header",
        "explain": "show the kernels, schedules and memory traffic of a program",
    }
    for name, summary in summaries.items():
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("file", type=Path, metavar="FILE", help="the program")
        add("--entry", metavar="NAME", help="the function, if the file has several")
        add("--arch", default="sm_90a", help="the GPU architecture (default: %(default)s)")
        add("--schedule", type=parse_schedule, metavar="FIELD=VALUE,...", help="schedule fields to pin")
        shape = {"type": parse_shape, "metavar": "NAME=SIZE,..."}
        if name == "build":
            tuning = "add a variant for these sizes; may be repeated; the C library is tuned for the first"
            add("--shape", **shape, action="append", default=[], help=tuning)
            add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where to save the kernel")
        else:
            add("--shape", **shape, default={}, help="sizes; those left out get moderate values")
        if name != "explain":
            backend = "the code generator (default: %(default)s)"
            add("--backend", choices=("cutedsl", "evt"), default="cutedsl", help=backend)
            add("--fast-math", action="store_true", help="allow approximate instructions")
    return parser


def _execute(options: argparse.Namespace) -> None:
    module = parse(options.file)
    common = {"entry": options.entry, "arch": options.arch, "schedule": options.schedule}
    if options.command != "explain":
        common |= {"backend": options.backend, "fast_math": options.fast_math}
    if options.command == "build":
        from ..compiler.export import export

        kernel, files = export(module, options.output, options.shape, **common)
        print(f"saved {kernel} in {options.output}, with {' and '.join(files)}")
        return
    sizes = checked_sizes(entry_function(module, options.entry), options.shape)
    if options.command == "run":
        from .run import run

        run(module, sizes, **common)
    else:
        from ..compiler.explain import explain

        print(explain(module, **common, sizes=sizes).rstrip("\n"))


def main(argv: Sequence[str] | None = None) -> int:
    options = _argument_parser().parse_args(argv)
    if argv is None:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        _execute(options)
    except CompileError as fault:
        print(fault, file=sys.stderr)
        return 1
    except (OSError, RuntimeError, ValueError, MemoryError) as fault:
        print(f"error: {str(fault) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`fgc`: run, build, explain, tune or time a program, or test the GPU."""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from .exits import interruptibly
from .flags import GPU_SECONDS, Merged, Once

_BACKENDS = ("cutedsl", "evt")
_BACKEND_HELP = "the code generator (default: cutedsl)"


def _assignments(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    values = {name.strip(): value.strip() for name, _, value in pairs}
    if len(values) != len(pairs) or not all([*values, *values.values()]):
        raise argparse.ArgumentTypeError(f"needs NAME=VALUE,... with each name once, got {text!r}")
    return values


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,30}", text) is not None


def parse_shape(text: str) -> dict[str, int | range]:
    """`M=1..512,N=1024` as a dictionary. A range has both its ends."""
    values = {name: value.split("..") for name, value in _assignments(text).items()}
    if not all(len(ends) <= 2 and all(_is_integer(end.strip()) for end in ends) for ends in values.values()):
        raise argparse.ArgumentTypeError(f"needs integer sizes, as in M=512,N=1024 or M=1..512, got {text!r}")
    return {
        name: range(int(first), int(last[0]) + 1) if last else int(first)
        for name, (first, *last) in values.items()
    }


def parse_schedule(text: str) -> dict[str, object]:
    """`tile_n=192,pingpong=true,row_reduce=split` as a dictionary."""
    return {
        name: int(value) if _is_integer(value) else {"true": True, "false": False}.get(value.lower(), value)
        for name, value in _assignments(text).items()
    }


def _positive(text: str) -> int:
    if not _is_integer(text) or not 1 <= int(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"needs an integer from 1 to 10000, got {text!r}")
    return int(text)


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fgc", description="Compile GEMMs with fused epilogues.")
    commands = parser.add_subparsers(dest="command", required=True)
    summaries = {
        "run": "compile a program, run it on random inputs and check the results",
        "build": "compile a program, and save the kernel with a C library and header",
        "explain": "show the kernels, schedules and memory traffic of a program",
        "tune": "find a program's fastest schedules on this GPU, and keep them in a tuning file",
        "bench": "time a program, and show its TFLOP/s, its bandwidth and how near it is to the roofline",
    }
    shapes = {
        "build": "add the variants for these sizes, or for a range as in M=1..4096; may be repeated",
        "tune": "sizes to tune for; may be repeated",
    }
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.register("action", None, Once)
        add = command.add_argument
        add("file", type=Path, metavar="FILE", help="the program")
        add("--entry", metavar="NAME", help="the function, if the file has several")
        arch = "a GPU architecture; may be repeated (default: this machine's, or sm_90a with no GPU)"
        add("--arch", action="append", help=arch)
        pins = "schedule fields to pin; may be repeated"
        add(
            "--schedule", type=parse_schedule, action=Merged, default={}, metavar="FIELD=VALUE,...", help=pins
        )
        shape = shapes.get(name, "sizes; may be repeated; those left out get moderate values")
        add("--shape", type=parse_shape, action="append", default=[], metavar="NAME=SIZE,...", help=shape)
        add("--backend", choices=_BACKENDS, help=_BACKEND_HELP)
        add("--fast-math", action="store_true", help="allow approximate instructions")
        if name == "build":
            add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where to save the kernel")
        if name == "tune":
            kept = "the tuning file to add to (default: NAME.tuning.json beside NAME.mlir)"
            add("-o", "--tuning", type=Path, metavar="JSON", help=kept)
            add("--candidates", type=_positive, metavar="COUNT", help="tilings to try for each GEMM")
        else:
            add("--tuning", type=Path, metavar="JSON", help="a tuning file to take schedules from")
    summary = "check and time a spread of programs on this GPU, and print a report"
    _add_selftest_flags(commands.add_parser("selftest", help=summary, description=summary))
    return parser


def _add_selftest_flags(command: argparse.ArgumentParser) -> None:
    command.register("action", None, Once)
    add = command.add_argument
    add("cases", nargs="*", action="store", metavar="CASE", help="a name in the report (default: all)")
    add("--arch", help="another architecture that this GPU runs, such as sm_90 on an H100")
    add("--backend", choices=_BACKENDS, help=_BACKEND_HELP)
    limit = f"when a case's launch, or its timing, is taken to hang (default: {GPU_SECONDS})"
    add("--timeout", type=_positive, metavar="SECONDS", help=limit)


def _execute(options: argparse.Namespace) -> int:
    from .commands import execute

    return execute(options)


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` it is the whole process, and handles that process's signals."""
    options = _argument_parser().parse_args(argv)
    if argv is not None:
        return _execute(options)
    if options.command not in ("tune", "bench"):  # these outlive a worker's broken pipe
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return interruptibly(lambda: _execute(options))


if __name__ == "__main__":
    sys.exit(main())

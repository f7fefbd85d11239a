"""`fgc-opt`: parse a program, run passes on it, and print it."""

import argparse
import gc
import signal
import sys
from collections.abc import Sequence

from .exits import interruptibly
from .flags import SEPARATOR, Once


def _argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fgc-opt", description="Parse a program, run passes on it, and print it."
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="the program, or - for standard input (the default)")
    passes = "passes to run, as in 'a,b{x=1}'; may be repeated"
    add("-p", "--pass-pipeline", action="append", default=[], metavar="PASSES", help=passes)
    add("-o", dest="output", action=Once, metavar="FILE", help="where to write the result")
    add("--split-input-file", action="store_true", help=f"treat each part between '{SEPARATOR}' lines alone")
    add(
        "--verify-diagnostics",
        action="store_true",
        help="require exactly the errors of 'expected-error' comments",
    )
    add("--print-ir-after-all", action="store_true", help="print the IR to standard error after each pass")
    add("--print-op-generic", action="store_true", help="print the IR in MLIR's generic form")
    add("--list-passes", action="store_true", help="list the passes and their options")
    return parser


def _execute(options: argparse.Namespace, whole_process: bool) -> int:
    from .transform import execute

    if whole_process:
        gc.freeze()  # or the collector walks everything imported, at exit too
    return execute(options)


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` it is the whole process, and handles that process's signals."""
    options = _argument_parser().parse_args(argv)
    if argv is not None:
        return _execute(options, whole_process=False)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return interruptibly(lambda: _execute(options, whole_process=True))


if __name__ == "__main__":
    sys.exit(main())

"""`fgc`: run, build, explain, tune or time a program."""

import argparse
import re
import signal
import sys
import warnings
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
    repeated_shapes = {
        "build": "add a variant for these sizes; may be repeated; the C library is tuned for the first",
        "tune": "sizes to tune for; may be repeated",
        "bench": "sizes; may be repeated; those left out get moderate values",
    }
    for name, summary in summaries.items():
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("file", type=Path, metavar="FILE", help="the program")
        add("--entry", metavar="NAME", help="the function, if the file has several")
        arch = "a GPU architecture; may be repeated (default: this machine's, or sm_90a with no GPU)"
        add("--arch", action="append", help=arch)
        add("--schedule", type=parse_schedule, metavar="FIELD=VALUE,...", help="schedule fields to pin")
        shape = {"type": parse_shape, "metavar": "NAME=SIZE,..."}
        if name in repeated_shapes:
            add("--shape", **shape, action="append", default=[], help=repeated_shapes[name])
        else:
            add("--shape", **shape, default={}, help="sizes; those left out get moderate values")
        backend = "the code generator (default: cutedsl, or evt where that has tcgen05 kernels)"
        add("--backend", choices=("cutedsl", "evt"), help=backend)
        add("--fast-math", action="store_true", help="allow approximate instructions")
        if name == "build":
            add("-o", dest="output", type=Path, required=True, metavar="DIR", help="where to save the kernel")
        if name == "tune":
            kept = "the tuning file to add to (default: NAME.tuning.json beside NAME.mlir)"
            add("-o", "--tuning", type=Path, metavar="JSON", help=kept)
            add("--candidates", type=_positive, metavar="COUNT", help="tilings to try for each GEMM")
        else:
            add("--tuning", type=Path, metavar="JSON", help="a tuning file to take schedules from")
    return parser


def _execute(options: argparse.Namespace) -> None:
    module = parse(options.file)
    common = {name: getattr(options, name) for name in ("entry", "arch", "backend", "fast_math")}
    common["schedule"] = options.schedule or {}
    if options.command == "build":
        from ..compiler.export import export

        kernel, files = export(module, options.output, options.shape, **common, tuning=options.tuning)
        targets = ", ".join(f"{arch} by {backend}" for arch, backend in kernel.targets.items())
        print(f"saved {kernel} for {targets} in {options.output}, with {', '.join(files)}")
        return
    given = options.shape if isinstance(options.shape, list) else [options.shape]
    shapes = [checked_sizes(entry_function(module, options.entry), sizes) for sizes in given or [{}]]
    if options.command == "tune":
        from ..compiler.tuned import variants_of
        from .tune import tune

        if shapes[0] and not given:
            raise CompileError(f"tune needs --shape, with sizes for {', '.join(shapes[0])}")
        path = options.tuning or options.file.with_suffix(".tuning.json")
        tune(variants_of(module, [], **common).program, shapes, path, options.candidates)
    elif options.command == "bench":
        from .bench import bench

        bench(module, shapes, **common, tuning=options.tuning)
    elif options.command == "run":
        from .run import run

        run(module, shapes[0], **common, tuning=options.tuning)
    else:
        from ..compiler.explain import explain

        print(explain(module, **common, sizes=shapes[0], tuning=options.tuning).rstrip("\n"))


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = _argument_parser().parse_args(argv)
    if argv is None and options.command not in ("tune", "bench"):  # these outlive a worker's broken pipe
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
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

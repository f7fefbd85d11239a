"""Carries out a command line of `fgc`, and turns each fault into one message."""

import argparse
import sys
import warnings

from ..compiler import CompileError, parse
from ..compiler.driver.shapes import checked_sizes, single_sizes
from ..compiler.syntax.parser import entry_function
from .exits import is_interrupted
from .flags import GPU_SECONDS


def execute(options: argparse.Namespace) -> int:
    """Gives the exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _dispatch(options)
    except CompileError as fault:
        print(fault, file=sys.stderr)
        return 1
    except (OSError, RuntimeError, ValueError, MemoryError) as fault:
        if not is_interrupted():
            print(f"error: {str(fault) or 'out of memory'}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _dispatch(options: argparse.Namespace) -> None:
    if options.command == "selftest":
        from .selftest.command import selftest

        selftest(options.cases, options.arch, options.backend, options.timeout or GPU_SECONDS)
        return
    module = parse(options.file)
    common = {name: getattr(options, name) for name in ("entry", "arch", "backend", "fast_math", "schedule")}
    if options.command == "build":
        from ..compiler.driver.export import export

        kernel, files = export(module, options.output, options.shape, **common, tuning=options.tuning)
        targets = ", ".join(f"{arch} by {backend}" for arch, backend in kernel.targets.items())
        print(f"saved {kernel} for {targets} in {options.output}, with {', '.join(files)}")
        return
    given = [single_sizes(options.command, sizes) for sizes in options.shape]
    shapes = [checked_sizes(entry_function(module, options.entry), sizes) for sizes in given or [{}]]
    if options.command == "tune":
        from ..compiler.driver.variants import variants_of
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

        for sizes in shapes:
            run(module, sizes, **common, tuning=options.tuning)
    else:
        from ..compiler.driver.explain import explain

        reports = [explain(module, **common, sizes=sizes, tuning=options.tuning) for sizes in shapes]
        print("\n\n".join(report.rstrip("\n") for report in reports))

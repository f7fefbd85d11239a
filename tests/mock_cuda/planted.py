"""`fgc` with selftest cases whose mock kernels misbehave: `python -m mock_cuda.planted selftest ...`."""

import sys
from pathlib import Path

from fgc.backends.cutedsl.build import COPY_SOURCE
from fgc.compiler import parse
from fgc.compiler.driver import build
from fgc.compiler.driver.variants import variants_of
from fgc.tools.cli import main
from fgc.tools.selftest.cases import CASES, Case

from .timing import cubin

PLAIN = (Path(__file__).parents[2] / "examples" / "plain.mlir").read_text()


class Planted(Case):
    """`entry` is a behaviour in timing.c. The case's process unpickles this class, and so gets its builds."""

    def variants(self, arch, backend):
        build._cubins = lambda sources, arch: [
            cubin("copy", 1) if source == COPY_SOURCE else cubin(self.entry, 100) for source in sources
        ]
        module, pins = parse(PLAIN.replace("@plain", f"@{self.entry}")), {"tile_m": 64, "tile_n": 64}
        return variants_of(module, [], arch=arch, backend=backend, schedule={**pins, "swap": False})


_BEHAVIOURS = ("works", "wrong", "hangs", "crashes", "faults", "racy")
PLANTED = {name: Planted(name, {"M": 64, "N": 128, "K": 64}) for name in _BEHAVIOURS}

if __name__ == "__main__":
    from mock_cuda import planted  # a pickle must name the class by its module, and not by __main__

    CASES.update(planted.PLANTED)
    sys.exit(main())

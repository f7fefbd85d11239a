"""Gathers, sums of GEMMs, ranges of columns and scatters."""

import functools
import os

import numpy as np
import pytest
from end_cases import CASES, MOE_COMBINE, QKV, SCATTER_CORNERS
from fused_ends import awkward_inputs, fused, random_ends
from harness import BACKEND, Program, arch_for, compile, default_backend_only, to_numpy

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 440)) * 200 // 440


class Fused(Program):
    @functools.cached_property
    def kernel(self):
        backend, fast_math = self.options["backend"], self.options.get("fast_math", False)
        return compile(fused(self.text, arch_for(backend), backend, fast_math), **self.options)


def run(program, sizes, seed, **options):
    given = enumerate(awkward_inputs(program.module, sizes, seed))
    program.run(sizes, given=list(given), twice=True, **options)


@default_backend_only
@pytest.mark.parametrize("scale", [1, 9])
@pytest.mark.parametrize("name", CASES)
def test_cases(name, scale):
    case = CASES[name]
    sizes = {name: size * (scale if name in "MKST" else 1) for name, size in case.all_sizes.items()}
    program = Fused(case.text, schedule=case.schedule, shapes=[sizes])
    run(program, sizes, 1, inputs="odd window" if case.padding else "window")


@default_backend_only
@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs(seed):
    text, sizes, fast_math = random_ends(seed, most=600)
    run((Program if seed % 5 == 4 else Fused)(text, fast_math=fast_math, shapes=[sizes]), sizes, seed)


@pytest.mark.parametrize("name", SCATTER_CORNERS)
def test_scatters_among_other_ops(name):
    program, sizes = Fused(SCATTER_CORNERS[name]), {"M": 200, "N": 136, "K": 72, "S": 300}
    program.run(sizes, given=list(enumerate(awkward_inputs(program.module, sizes, 0))))


@pytest.mark.parametrize("backend", [BACKEND, "evt"])
@pytest.mark.parametrize("text", [QKV, MOE_COMBINE], ids=["replace", "add"])
def test_scatters_in_place(text, backend):
    program = Fused(text, backend=backend)
    sizes = {"M": 70, "N": 8, "K": 72, "G": 2, "S": 200, "T": 33}
    args = awkward_inputs(program.module, sizes, 0)
    tensors = program.tensors(args)
    out = [None, *tensors[-2:]] if text == QKV else tensors[-1:]
    program.check(args, program.kernel(*tensors, out=out))
    assert not np.array_equal(to_numpy(tensors[-1]), args[-1])

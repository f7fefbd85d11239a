"""Gathers, sums of GEMMs, ranges of columns and scatters."""

import os

import numpy as np
import pytest
from end_cases import CASES, MOE_COMBINE, QKV, SCATTER_CORNERS
from fused_ends import awkward_inputs, random_ends
from harness import BACKEND, Program, default_backend_only, to_numpy

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 440)) * 200 // 440


def run(program, sizes, seed, **options):
    given = enumerate(awkward_inputs(program.module, sizes, seed))
    program.run(sizes, given=list(given), twice=True, **options)


@default_backend_only
@pytest.mark.parametrize("scale", [1, 9])
@pytest.mark.parametrize("name", CASES)
def test_cases(name, scale):
    case = CASES[name]
    sizes = case.scaled("MKST", scale)
    program = Program(case.text, schedule=case.schedule, shapes=[sizes])
    run(program, sizes, 1, inputs="odd window" if case.padding else "window")


@default_backend_only
@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs(seed):
    text, sizes, fast_math = random_ends(seed, most=600)
    run(Program(text, fast_math=fast_math, shapes=[sizes]), sizes, seed)


@pytest.mark.parametrize("name", SCATTER_CORNERS)
def test_scatters_among_other_ops(name):
    program, sizes = Program(SCATTER_CORNERS[name]), {"M": 200, "N": 136, "K": 72, "S": 300}
    program.run(sizes, given=list(enumerate(awkward_inputs(program.module, sizes, 0))))


@pytest.mark.parametrize("backend", [BACKEND, "evt"])
@pytest.mark.parametrize("text", [QKV, MOE_COMBINE], ids=["replace", "add"])
def test_scatters_in_place(text, backend):
    program = Program(text, backend=backend)
    sizes = {"M": 70, "N": 8, "K": 72, "G": 2, "S": 200, "T": 33}
    args = awkward_inputs(program.module, sizes, 0)
    tensors = program.tensors(args)
    out = [None, *tensors[-2:]] if text == QKV else tensors[-1:]
    program.check(args, program.kernel(*tensors, out=out))
    assert not np.array_equal(to_numpy(tensors[-1]), args[-1])

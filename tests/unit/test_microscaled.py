"""MXFP8, MXFP4, NVFP4 and unscaled fp4 products keep their meaning in the `tile` dialect."""

import numpy as np
import pytest
from fgc.compiler import CompileError, interpret, parse, print_ir, run_pipeline
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fgc.dialects import tile
from microscaled import PROGRAMS, linear, sizes


def _tiled(text):
    module = parse(text)
    run_pipeline(module, "canonicalize, cse, convert-epi-to-tile")
    return parse(print_ir(module))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_kernels_give_the_bits_that_the_program_does(name):
    source, tiled = parse(PROGRAMS[name]), _tiled(PROGRAMS[name])
    args = random_inputs(source, sizes(PROGRAMS[name]), 0, dyadic=True)
    expected = interpret(source, *args)
    assert np.any(expected) and np.array_equal(interpret(tiled, *args), expected)
    matmul = [op for op in tiled.walk() if isinstance(op, tile.MatmulOp)][-1]
    assert matmul.widens and not matmul.promotes and matmul.microscaled == bool(matmul.scales)


@pytest.mark.parametrize("changed", [{"K": 2}, {"K": 130, "M": 1}, {"M": 32, "N": 129}, {"K": 0}], ids=str)
@pytest.mark.parametrize("layout", ["plain", "blocked"])
def test_ragged_blocks(layout, changed):
    text = linear("nvfp4", layout)
    args = random_inputs(parse(text), sizes(text) | changed, 0, dyadic=True)
    assert np.array_equal(interpret(_tiled(text), *args), interpret(parse(text), *args))


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("mxfp8 blocked", 1),
        ("groups of rows blocked", 1),
        ("quantised input blocked", 2),
        ("quantised product blocked", 2),
    ],
)
def test_blocked_scales_take_no_kernel_of_their_own(name, kernels):
    assert sum(isinstance(op, tile.KernelOp) for op in _tiled(PROGRAMS[name]).walk()) == kernels


@pytest.mark.parametrize("name", ["mxfp8 plain", "unscaled"])
def test_evt_on_hopper_names_the_other_backend(name):
    with pytest.raises(CompileError, match='microscaled operands on sm_90a; the "cutedsl" backend can'):
        lower(parse(PROGRAMS[name]), backend="evt")

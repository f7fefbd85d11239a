"""Kernels that a released version saved run under today's runtime."""

import platform
from pathlib import Path

import pytest
from fgc.runtime import load
from harness import Program, mnk
from under_test import GPU

RELEASED = Path(__file__).parents[1] / "released" / "086eb0f"


@pytest.mark.skipif(platform.machine() != "x86_64" or GPU != 90, reason="they are for x86-64 and sm_90a")
@pytest.mark.parametrize(("folder", "example"), [("saved_v1", "bias_gelu"), ("saved_v2", "logsumexp")])
def test_a_saved_kernel_runs(folder, example):
    program = Program.example(example)
    program.kernel = load(RELEASED / folder)
    for sizes in (mnk(300, 520, 136), mnk(16, 4096, 256)):
        program.run(sizes, twice=True)

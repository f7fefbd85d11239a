"""Random programs against the checker. FGC_RANDOM_PROGRAMS sets how many, in all."""

import os

import pytest
from fgc.compiler.driver.build import build_library
from fgc.compiler.driver.lowering import lower
from fgc.runtime import Kernel
from fgc.runtime.native import load_library
from harness import BACKEND, Program, arch_for, default_backend_only, skipping_refusals
from programs import MAINLOOPS, layer_variant, random_program

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 440))
POINTWISE_COUNT = COUNT * 120 // 440
MIXES = [
    ("reduce",),
    ("contract",),
    ("pointwise", "reduce", "contract"),
    ("reduce", "contract"),
    ("pointwise", "reduce", "contract", "cut"),
]


def run(seed, features, backend=BACKEND, mainloop=None):
    text, sizes, fast_math = random_program(seed, features, mainloop=mainloop)
    variant = layer_variant(seed, sizes)
    program = Program(text, fast_math=fast_math, variant=variant)
    with program.reporting(sizes), skipping_refusals(backend, arch_for(backend)):
        options = {"backend": backend, "arch": arch_for(backend), "fast_math": fast_math, "schedule": None}
        plan = lower(program.module, entry=None, shapes=variant.sizes, **options).plan
        program.kernel = Kernel([load_library(build_library(plan))])
    program.run(sizes, seed=seed, dyadic=seed % 3 == 0, twice=True)


@pytest.mark.parametrize("seed", range(POINTWISE_COUNT))
def test_pointwise(seed):
    run(seed, ("pointwise",))


@pytest.mark.parametrize("seed", range(COUNT - POINTWISE_COUNT))
def test_mixed(seed):
    run(seed, MIXES[seed % len(MIXES)])


@pytest.mark.parametrize("seed", range(COUNT * 60 // 440))
def test_composite_ops(seed):
    run(4000 + seed, ("composite", *[(), *MIXES][seed % (1 + len(MIXES))]))


@pytest.mark.parametrize("seed", range(40))
def test_on_evt(seed):
    run(1000 + seed, [("pointwise",), *MIXES][seed % (1 + len(MIXES))], "evt")


@default_backend_only
@pytest.mark.parametrize("seed", range(COUNT * 70 // 440))
def test_other_mainloops(seed):
    run(2000 + seed, [("pointwise",), *MIXES][seed % 6], mainloop=MAINLOOPS[seed % len(MAINLOOPS)])


@pytest.mark.parametrize("seed", range(4))
def test_8_bit_operands_on_evt(seed):
    run(3000 + seed, [("pointwise",), ("reduce", "contract")][seed // 2], "evt", MAINLOOPS[seed % 2])


@pytest.mark.parametrize("seed", [0, 1, 14, 19, 23, 24, 25, 29])
def test_scales_and_row_groups_on_evt(seed):
    """Between them, these seeds have batches, stacked and split parts, reductions and both group nodes."""
    run(3100 + seed, [("pointwise",), *MIXES][seed // 3 % 6], "evt", MAINLOOPS[2 + seed % 3])

"""Operands that have prologues."""

import functools
import os

import microscaled
import pytest
from end_cases import NORM_LINEAR
from fused_ends import awkward_inputs, fused
from harness import DEVICE, Program, arch_for, compile, default_backend_only, hopper_only, torch
from prologues import CASES, FORMATS, SIGNED, TEXTS, random_prologue

COUNT = int(os.environ.get("FGC_RANDOM_PROGRAMS", 440)) * 200 // 440
pytestmark = default_backend_only


class ByDefault(Program):
    def run_twice(self, sizes, seed, **options):
        self.run(
            sizes, given=list(enumerate(awkward_inputs(self.module, sizes, seed))), twice=True, **options
        )


class WithPrologues(ByDefault):
    """With those that few rows would get, at any size."""

    @functools.cached_property
    def kernel(self):
        backend, fast_math = self.options["backend"], self.options.get("fast_math", False)
        return compile(fused(self.text, arch_for(backend), backend, fast_math, few_rows=True), **self.options)


@pytest.mark.parametrize("scale", [1, 9])
@pytest.mark.parametrize("name", CASES)
def test_cases(name, scale):
    case = CASES[name]
    sizes = case.scaled("MNK", scale)
    program = WithPrologues(
        case.text, schedule=case.schedule, shapes=[sizes], fast_math=case.text == NORM_LINEAR
    )
    program.run_twice(sizes, 1, inputs="odd window" if case.padding else "window")
    assert program.kernel.launches == 1


@pytest.mark.parametrize("rows", [1, 37, 700])
@pytest.mark.parametrize("name", FORMATS)
def test_formats_under_the_default_schedule(name, rows):
    (program := ByDefault(TEXTS[name], jit=True)).run_twice({"M": rows, "N": 1152, "K": 1408, "G": 5}, 0)
    assert program.kernel.launches == 1


@hopper_only
def test_a_row_has_the_same_bits_however_many_share_its_tile():
    kernel = compile(SIGNED, schedule={"tile_m": 32, "tile_n": 128, "split_k": 1}, batch_invariant=True)
    x = torch.randn(32, 4160, device=DEVICE, dtype=torch.bfloat16)
    weight = torch.randint(256, (1024, 65, 32), device=DEVICE, dtype=torch.uint8)
    scale = torch.randn(1024, 65, 1, device=DEVICE, dtype=torch.bfloat16)
    assert torch.equal(kernel(x[:8], weight, scale), kernel(x, weight, scale)[:8])


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (64, 1), (65, 2), (700, 2)])
def test_a_norm_is_in_the_gemms_launch_when_decoding(rows, launches):
    program = ByDefault(NORM_LINEAR, fast_math=True, jit=True)
    program.run_twice({"M": rows, "N": 1152, "K": 1408}, 0)
    assert program.kernel.launches == launches


@pytest.mark.parametrize("name", microscaled.PROGRAMS)
def test_microscaled_products(name):
    ByDefault(text := microscaled.PROGRAMS[name]).run_twice(microscaled.sizes(text), 0)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_programs(seed):
    text, sizes, fast_math = random_prologue(seed, most=400)
    ByDefault(text, fast_math=fast_math, shapes=[sizes]).run_twice(sizes, seed)

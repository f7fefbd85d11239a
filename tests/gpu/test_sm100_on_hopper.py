"""fgc's own SM100 mainloop on an H100, through the stand-in for `tcgen05`.

A barrier bug hangs the GPU, so run this under `timeout`. The unit tests plant the faults that would hang.
"""

from dataclasses import replace

import microscaled
import pytest
from end_cases import CASES
from fgc.backends.targets import TARGETS
from fgc.backends.variant import parse_layouts
from fgc.compiler.check import Mismatch
from fgc.compiler.driver.build import build_library
from fgc.compiler.driver.lowering import lower
from fgc.compiler.driver.shapes import size_names
from fgc.runtime import Kernel
from fgc.runtime.native import load_library
from harness import EXAMPLES, Program, arch_for, mnk
from sm100_programs import ENDS, JOINED, PINNED, REFUSED, for_hopper, random_case
from test_examples import sizes_near


@pytest.fixture(autouse=True)
def _hopper():
    if not TARGETS[arch_for("cutedsl")].wgmma:
        pytest.skip("needs sm_90a")


def run(text, sizes, schedule=PINNED, fast_math=False, edit=lambda source: source, layouts=""):
    program = Program(text, fast_math=fast_math)
    options = {
        "schedule": schedule,
        "shapes": [sizes],
        "fast_math": fast_math,
        "layouts": parse_layouts(layouts),
    }
    plan = lower(program.module, arch="sm_100a", **options).plan
    launches = tuple(replace(each, source=edit(each.source)) for each in for_hopper(plan).launches)
    program.kernel = Kernel([load_library(build_library(replace(plan, arch="sm_90a", launches=launches)))])
    program.run(sizes, twice=True)


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.mlir")))
def test_examples(name):
    program = Program.example(name)
    run(program.text, sizes_near(program, M=300, N=392, K=264))


@pytest.mark.parametrize("name", [name for name in microscaled.PROGRAMS if name not in REFUSED])
def test_scaled_operands(name):
    text = microscaled.PROGRAMS[name]
    run(text, microscaled.sizes(text))


@pytest.mark.parametrize("seed", range(160))
def test_random_programs(seed):
    (text, sizes, fast_math), schedule = random_case(seed)
    run(text, sizes, schedule, fast_math)


@pytest.mark.parametrize("name", ENDS)
def test_sums_and_gathers(name):
    text, sizes = CASES[name].text, CASES[name].all_sizes
    sizes = {each: sizes[each] for each in size_names(Program(text).function)}
    run(text, sizes, PINNED | ENDS[name])


def test_joined_gemms():
    run(JOINED, mnk(300, 392, 264) | {"V": 72})


def test_unaligned_tensors_in_the_epilogue():
    run(Program.example("residual").text, mnk(300, 391, 264), layouts="epilogue_unaligned")


def test_a_wrong_descriptor_shows():
    def with_a_as_f16(source):
        return source.replace("mma.descriptor(first_scale)", "mma.descriptor(first_scale) ^ 1 << 7")

    with pytest.raises(Mismatch):
        run(Program.example("plain").text, mnk(128, 128, 64), edit=with_a_as_f16)

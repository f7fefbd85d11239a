"""A real CuTeDSL kernel for each architecture, built with no GPU."""

import re
import subprocess

import pytest
from c_callers import EXAMPLES, build_example
from fgc.backends.targets import TARGETS
from fgc.backends.variant import Variant
from fgc.compiler import parse
from fgc.compiler.driver.cubins import local_bytes
from fgc.compiler.driver.program import Program
from fgc.runtime.native import load_library

_CUBIN = re.compile(rb"(?s)\x7fELF.{14}\xbe\x00.{28}(..)")
"""Gives two bytes of the flags. Which of them names the architecture depends on the toolkit."""


@pytest.mark.parametrize("arch", [name for name, target in TARGETS.items() if name == target.machine])
def test_builds(arch):
    program, target = Program(parse(EXAMPLES / "bias_gelu.mlir"), arch=arch), TARGETS[arch]
    image = program.image(Variant())
    numbers = {101, 110} if target.runs_on == 110 else {target.runs_on}  # CUDA 12 has the older number
    assert [bool(numbers & set(flags)) for flags in _CUBIN.findall(image)] == [True, True]
    assert (load_library(image).arch, load_library(image).capability) == (arch, target.runs_on)
    assert 0 < program.general.plan.launches[0].shared_bytes <= target.shared_bytes
    assert local_bytes(image) is not None


def test_the_example_links_a_library_of_several_architectures(tmp_path):
    example = build_example(tmp_path, "--arch=sm_80", "--arch=sm_90a")
    needed = subprocess.check_output(["ldd", example], text=True)
    for arch in ("sm_80", "sm_90a"):
        assert str(tmp_path / "kernel" / f"libfgc_bias_gelu.{arch}.so") in needed

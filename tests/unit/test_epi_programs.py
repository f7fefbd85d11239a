"""The examples and random programs, before and after each pass on `epi`."""

import re
from pathlib import Path

import numpy as np
import pytest
from fgc.compiler import interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import allowed_ranges, check
from fgc.compiler.inputs import random_inputs
from fgc.compiler.syntax.parser import entry_function
from fgc.dialects.epi import POINTWISE
from fgc.dialects.epi.reduce import REDUCE_KINDS
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import FEATURES, random_program

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.mlir"))
SIZES = {"B": 2, "G": 3, "P": 9, "M": 128, "N": 256, "K": 128, "R": 8, "S": 200, "T": 50}


def check_each_stage(text, sizes, passes, dyadic=False, fast_math=False):
    original, module = parse(text), parse(text)
    args = random_inputs(original, sizes, 0, dyadic=dyadic)
    for pipeline in ("", *passes):
        run_pipeline(module, pipeline)
        printed = print_ir(module)
        module = parse(printed)
        assert print_ir(module) == printed
        check(original, args, interpret(module, *args), fast_math=fast_math)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples(path):
    check_each_stage(path, SIZES, ["decompose,canonicalize,cse"])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sets(st.sampled_from(FEATURES), min_size=1), st.booleans())
def test_random_programs(seed, features, dyadic):
    text, sizes, fast_math = random_program(seed, features, max_size=24)
    check_each_stage(text, sizes, ["canonicalize", "decompose", "cse"], dyadic, fast_math)


def test_random_programs_leave_little_slack():
    tight = []
    for seed in range(60):
        text, sizes, fast_math = random_program(seed, FEATURES, max_size=64)
        module = parse(text)
        for allowed in allowed_ranges(entry_function(module), random_inputs(module, sizes, seed), fast_math):
            with np.errstate(invalid="ignore"):
                tight.append(
                    np.mean(allowed.finite & (allowed.high - allowed.low <= 0.02 * (1 + allowed.magnitude)))
                )
    assert np.mean(tight) > 0.95


def test_random_programs_cover_the_language():
    text = "".join(random_program(seed, FEATURES[: 1 + seed % 3]).text for seed in range(1200))
    assert set(re.findall(r"epi\.(\w+)", text)) >= {
        *POINTWISE,
        "gather",
        "iota",
        "split",
        "concat",
        "to_blocked",
    }
    assert set(re.findall(r'kind = "(\w+)"', text)) == set(REDUCE_KINDS)


@pytest.mark.parametrize("example", ["dgelu_dbias", "dswiglu"])
def test_backward_examples_give_the_derivative(example):
    text = (ROOT / "examples" / f"{example}.mlir").read_text()
    module = parse(re.sub(r"(N x |2 x |to = )bf16(?!>, %z)", r"\1f32", text))
    one = np.ones((1, 1), "bfloat16")
    z = np.random.default_rng(0).normal(size=(1, 2 if example == "dswiglu" else 1)).astype(np.float32)
    steps = np.eye(z.size, dtype=np.float32) / 128
    rises = [interpret(module, one, one, z + h)[1] - interpret(module, one, one, z - h)[1] for h in steps]
    np.testing.assert_allclose(interpret(module, one, one, z)[0].ravel(), np.ravel(rises) * 64, atol=1e-4)

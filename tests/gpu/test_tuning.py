"""Tuning and timing on a real GPU, with few candidates."""

import contextlib
import json
import re
from dataclasses import replace

import pytest
from fgc.backends.variant import Variant
from fgc.compiler.driver.build import build_library
from fgc.compiler.driver.program import Program as Options
from fgc.compiler.tuning import search, trials
from fgc.compiler.tuning.trials import Bench, Trial
from fgc.tools.cli import main
from harness import ARCH, BACKEND, EXAMPLES, FUSED, GPU, Program, default_backend_only, flags, mnk, torch

_BROKEN = """
from fgc.backends.cutedsl.core import ptx
from fgc.backends.cutedsl.core.dsl import asm, constant, loop

class Broken:
    name, threads, parameter_bytes = kernel.name, kernel.threads, kernel.parameter_bytes
    ctas_per_sm = kernel.ctas_per_sm

    def __call__(self, block):
        zero = constant(0, "i64")
        {body}

kernel = Broken()
"""
_FAULTS = "ptx.store_global(zero + 8, 8, [zero])"
_PAUSE = "ptx.follow_previous_kernel()" if GPU >= 90 else "asm('nanosleep.u32 0;')"
_HANGS = f"loop(zero, zero + 2**33, 1, lambda i: {_PAUSE})"
"""On an H100 it ends by itself after about a minute."""
_IDLES = "ptx.follow_previous_kernel()"


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.setitem(search.CANDIDATES, BACKEND, 4)


def entries(path):
    return json.loads(path.read_text())["entries"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("dgelu_dbias", "M=2000,N=1032,K=520"),
        ("swiglu_quant", "M=16,N=4096,K=4096"),
        pytest.param("moe_swiglu", "M=3000,N=512,K=256,G=12", marks=default_backend_only),
    ],
)
def test_tune_then_bench_then_run(name, shape, tmp_path, capsys):
    path = tmp_path / "tuning.json"
    given = [str(EXAMPLES / f"{name}.mlir"), "--shape", shape, "--tuning", str(path), *flags()]
    assert main(["tune", *given]) == 0
    assert "candidates: 0 failed" in capsys.readouterr().out
    assert main(["bench", *given]) == 0
    report = capsys.readouterr().out
    assert "(tuned)" in report
    assert 0 < int(re.search(r"roofline +(\d+)%", report)[1]) <= 100
    assert main(["run", *given]) == 0
    assert "every element is right" in capsys.readouterr().out


def test_the_first_call_tunes_for_its_own_sizes_and_layout(tmp_path):
    path, sizes = tmp_path / "tuning.json", mnk(520, 264, 136)
    program = FUSED.variant(tune=True, tuning=path, jit=True)
    program.run(sizes, inputs="transposed", twice=True)
    (entry,) = entries(path)
    assert (entry["shapes"], entry["flipped"], entry["gpu"]) == ([sizes], 3, torch.cuda.get_device_name())
    FUSED.variant(tuning=path).run(sizes, inputs="transposed")


def test_the_first_call_can_be_captured(tmp_path):
    program = Program.example("residual", tune=True, tuning=tmp_path / "tuning.json", jit=True)
    args = program.inputs(mnk(264, 264, 136))
    tensors, graph, kernel = program.tensors(args), torch.cuda.CUDAGraph(), program.kernel
    with torch.cuda.graph(graph):
        kernel(*tensors, out=tensors[2])
    graph.replay()
    program.check(args, tensors[2])
    assert len(entries(tmp_path / "tuning.json")) == 1


@default_backend_only
def test_kernels_that_fault_hang_or_write_nothing_are_survived(monkeypatch):
    monkeypatch.setattr(trials, "PATIENCE", 4.0)
    program = Options(Program.example("plain").module, arch=ARCH)
    plan = program.lower(Variant()).plan
    (launch,) = plan.launches

    def candidate(body):
        source = launch.source + (_BROKEN.format(body=body) if body else "")
        return Trial([], image=build_library(replace(plan, launches=(replace(launch, source=source),))))

    faults, hangs, idles, right = found = [candidate(body) for body in (_FAULTS, _HANGS, _IDLES, None)]
    with contextlib.closing(Bench(program)) as bench:
        bench.check(found, [mnk(1024, 1024, 512)], frozenset())
        bench.time(found, [mnk(1024, 1024, 512)], frozenset(), 3)
    assert "ILLEGAL_ADDRESS" in faults.fault
    assert "it hung" in hangs.fault
    assert "is nan" in idles.fault
    assert right.fault is None
    assert 1e-6 < right.seconds[0] < 1e-3

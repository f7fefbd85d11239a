"""What users stored with a released version opens whole, and what they wrote against it keeps working."""

import json
import platform
import re
from pathlib import Path

import pytest
from fgc.compiler import emitted_source, interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.shapes import checked_sizes
from fgc.compiler.driver.variants import variants_of
from fgc.compiler.inputs import random_inputs
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects.tile.attributes import canonical_fields
from fgc.runtime import load
from fgc.tools.cli import main

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released" / "086eb0f"
BIAS_GELU = ROOT / "examples" / "bias_gelu.mlir"
native = pytest.mark.skipif(platform.machine() != "x86_64", reason="the saved kernels are x86-64 code")
each_program = pytest.mark.parametrize("path", sorted(RELEASED.glob("ir/*.mlir")), ids=lambda path: path.stem)


def stages(path):
    """Each stage's text, with the passes that led to it from the one before."""
    texts = path.read_text().split("// -----\n")
    return [(text, text.partition("\n")[0].removeprefix("// passes:").strip()) for text in texts]


@each_program
def test_printed_ir_of_every_stage_keeps_its_meaning(path):
    *computing, (launches, _) = stages(path)
    source = parse(computing[0][0])
    sizes = checked_sizes(epi_function(source, None), {"M": 72, "N": 256, "K": 128})
    args = random_inputs(source, sizes, 0)
    for text, _ in computing:
        check(source, args, interpret(parse(print_ir(parse(text))), *args))
    stored = re.findall(r'source = ("(?:[^"\\]|\\.)*")', launches)
    assert emitted_source(parse(print_ir(parse(launches)))) == "\n\n".join(map(json.loads, stored))


@each_program
def test_printed_ir_of_every_stage_goes_through_the_remaining_passes(path):
    found = stages(path)
    for i, (text, _) in enumerate(found[:-1]):
        module = parse(text)
        run_pipeline(module, [passes for _, passes in found[i + 1 :]])
        assert print_ir(module).count("\n  tile.launch") == found[-1][0].count("\n  tile.launch") > 0


@native
@pytest.mark.parametrize(
    ("folder", "name", "archs"),
    [("saved_v1", "bias_gelu", ["sm_90a"]), ("saved_v2", "logsumexp", ["sm_80", "sm_90a"])],
)
def test_a_saved_kernel_loads_whole(folder, name, archs, tmp_path):
    kernel = load(RELEASED / folder)
    assert repr(kernel).startswith(f"<Kernel @{name}(")
    assert kernel.targets == dict.fromkeys(archs, "cutedsl")
    kernel.save(tmp_path)
    before, after = (
        sorted(each.read_bytes() for each in where.glob("variant-*.so"))
        for where in (RELEASED / folder, tmp_path)
    )
    assert after == before
    assert load(tmp_path).targets == kernel.targets


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", json.loads((RELEASED / "tuning.json").read_text())["entries"])
def test_each_entry_of_a_tuning_file_gives_its_schedule(entry):
    options = {"tuning": RELEASED / "tuning.json", "arch": entry["arch"], "backend": entry["backend"]}
    variants = variants_of(parse(entry["program"]), entry["shapes"], **options)
    (gemm,) = variants.program.lower(variants.for_contiguous(entry["shapes"][0])).gemms
    assert canonical_fields(entry["schedules"][0]).items() <= gemm.attr("schedule").given.items()


def test_a_payload_of_the_custom_op_runs():
    torch = pytest.importorskip("torch")
    import fgc.frontends.torch  # noqa: F401

    x, w, b = (torch.randn(shape, generator=torch.manual_seed(0)).bfloat16() for shape in [(5, 8), (3, 8), 3])
    (y,) = torch.ops.fgc.run((RELEASED / "fgc_run_payload.json").read_text(), [x, w, b], [], [])
    wanted = torch.nn.functional.gelu(x.float() @ w.float().T + b, approximate="tanh")
    torch.testing.assert_close(y, wanted.bfloat16())


def test_the_c_header_declares_what_it_did(tmp_path):
    def declarations(folder):
        return re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", (folder / "fgc_bias_gelu.h").read_text()).split()

    assert main(["build", str(BIAS_GELU), "-o", str(tmp_path / "kernel")]) == 0
    assert declarations(tmp_path / "kernel") == declarations(RELEASED / "saved_v1")

"""Which variants a kernel builds for its calls' sizes, and which of them a call takes, on the mock driver."""

import itertools
from pathlib import Path

import mock_cuda
import numpy as np
import pytest
from c_callers import CLibrary, succeed
from fgc.backends.variant import Variant
from fgc.compiler import CompileError, compile, parse
from fgc.compiler.driver.shortlist import cover
from fgc.compiler.driver.variants import variants_of
from fgc.runtime import device, load
from fgc.tools.cli import main
from mock_cuda import driver, empty
from test_c_api import described

if device.device_count():
    pytest.skip("these tests describe the machine themselves", allow_module_level=True)

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = EXAMPLES / "plain.mlir"
WEIGHTS = {"N": 2304, "K": 768}
ROWS = (1, 16, 17, 48, 100, 295, 640, 1414, 3000)
NARROW_THEN_WIDE = """
epi.func @f(%x: tensor<M x K x bf16>, %down: tensor<K x R x bf16>, %up: tensor<R x N x bf16>) {
  %wide = epi.matmul %x, %down
  %h = epi.cast %wide {to = bf16}
  %acc = epi.matmul %h, %up
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}"""


@pytest.fixture(autouse=True)
def built(monkeypatch, tmp_path):
    plans = []
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "cache"))
    mock_cuda.builds_named(monkeypatch, plans.append)
    driver().take()
    return plans


def operands(m):
    return [empty((rows, WEIGHTS["K"]), "bfloat16") for rows in (m, WEIGHTS["N"])]


def launched():
    (only,) = driver().take()
    return only.name, only.cluster, only.shared


def ran(kernel, m):
    kernel(*operands(m))
    return launched()


@pytest.mark.parametrize("name", ["plain", "swiglu", "wgrad", "moe_swiglu", "fp8_block"])
@pytest.mark.parametrize(("n", "k"), [(768, 768), (21504, 5376)])
def test_every_number_of_tokens_takes_at_most_ten_variants(name, n, k):
    variants = variants_of(parse(EXAMPLES / f"{name}.mlir"), [])
    (tokens,) = variants.shortlists.tokens
    weights = dict(zip(sorted(set("MNK") - {tokens}), (k, n), strict=True)) | {"G": 32}
    taken = variants.shortlists.of(weights, frozenset()).best(weights | {tokens: np.arange(1, 65537)})
    assert tokens == ("K" if name == "wgrad" else "M")
    assert 1 < len({Variant(), *taken}) <= 10


def test_a_call_s_variant_does_not_depend_on_earlier_calls():
    first, second = compile(PLAIN), compile(PLAIN)
    rising = [ran(first, m) for m in ROWS]
    assert [ran(second, m) for m in reversed(ROWS)] == rising[::-1]
    assert len(set(rising)) > 3


def test_a_range_builds_all_that_its_calls_take(built):
    kernel = compile(PLAIN, shapes=[WEIGHTS | {"M": range(1, 4097)}])
    count = len(built)
    assert len({ran(kernel, m) for m in ROWS}) > 3
    assert len(built) == count <= 10


def test_a_saved_kernel_and_a_c_library_choose_as_the_compiler_does(tmp_path):
    folder, program = tmp_path / "kernel", tmp_path / "ranged.mlir"
    program.write_text(PLAIN.read_text().replace("@plain", "@ranged"))
    assert main(["build", str(program), "-o", str(folder), "--shape", "M=1..4096,N=2304,K=768"]) == 0
    kernel, loaded, library = compile(program), load(folder), CLibrary(folder)
    for m in ROWS:
        tensors = [*operands(m), empty((m, WEIGHTS["N"]), "bfloat16")]
        arguments = library.arguments(WEIGHTS | {"M": m}, map(described, tensors))
        workspace = empty((library.workspace_size(arguments),), "uint8")
        succeed(library.launch(arguments, workspace.address, workspace.size, None))
        assert launched() == ran(loaded, m) == ran(kernel, m)


def test_each_gemm_is_scheduled_for_its_own_sizes():
    variants = variants_of(parse(NARROW_THEN_WIDE), [])
    narrow, wide = variants.for_contiguous({"M": 2048, "K": 4096, "R": 16, "N": 14336}).gemms
    assert narrow["tile_n"] <= 64 < wide["tile_n"]


def test_batch_invariant_calls_all_take_one_variant(built):
    kernel = compile(PLAIN, batch_invariant=True, shapes=[WEIGHTS | {"M": range(1, 4097)}])
    assert len({ran(kernel, m) for m in ROWS}) == len(built) == 1
    with pytest.raises(CompileError, match="stream_k makes a row's bits depend on M"):
        compile(PLAIN, batch_invariant=True, schedule={"stream_k": True})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"M": range(5, 5)}, "the range of M is empty"),
        ({"M": range(-1, 5)}, "M"),
        ({"Q": range(1, 5)}, "no size named Q"),
        ({"N": range(8, 10**6, 8), "K": range(8, 10**6, 8)}, "weight shapes, and the limit is 256"),
    ],
)
def test_a_bad_range_is_refused_before_any_build(sizes, message, built):
    with pytest.raises(CompileError, match=message):
        compile(PLAIN, shapes=[sizes])
    assert not built


def test_a_shortlist_is_near_the_best_of_its_length():
    cycles = 1 + np.random.default_rng(0).random((12, 30))

    def mean(rows):
        return cycles[list(rows)].min(axis=0).mean()

    chosen = cover(cycles, np.ones(30), 3)
    assert len(chosen) == 3
    assert mean(chosen) < 1.03 * min(map(mean, itertools.combinations(range(12), 3)))


def test_few_rows_take_the_norm_into_the_gemm_in_a_saved_kernel_too(tmp_path):
    sizes, kernels = {"M": range(1, 300), **WEIGHTS}, []
    kernel = compile(EXAMPLES / "norm_linear.mlir", fast_math=True, shapes=[sizes])
    kernel.save(tmp_path / "saved")
    for each, m in itertools.product((kernel, load(tmp_path / "saved")), (200, 1, 65, 64)):
        x, w = operands(m)
        each(x, empty((WEIGHTS["K"],), "bfloat16"), w)
        kernels.append(len(driver().take()))
    assert kernels == [2, 1, 2, 1] * 2


def test_few_rows_count_among_the_ten_variants_and_batch_invariant_has_none():
    module, sizes = parse(EXAMPLES / "norm_linear.mlir"), {"M": range(1, 65537), **WEIGHTS}
    assert len(set(variants_of(module, [sizes], fast_math=True).wanted())) <= 10
    assert variants_of(module, [], fast_math=True, batch_invariant=True).program.for_few_rows is None


@pytest.mark.parametrize(("pins", "launches"), [({}, 1), ({"cluster_m": 2}, 1), ({"dynamic": True}, 2)])
def test_a_fused_operand_gives_way_to_a_pin_that_it_rules_out(pins, launches):
    assert compile(EXAMPLES / "moe_gather.mlir", schedule=pins).launches == launches

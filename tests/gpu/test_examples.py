"""The examples, their launches and their workspace."""

import pytest
from fgc.compiler.driver.shapes import checked_sizes
from harness import DEVICE, EXAMPLES, TARGET, Program, default_backend_only, extra_bytes, mnk, torch

NOT_ON_EVT = ["moe_wgrad", "moe_fp8_wgrad"]
NOT_ON_EVT += ["mxfp8_linear", "mxfp4_linear", "nvfp4_linear"] * (not TARGET.tcgen05)
NAMES = [
    pytest.param(path.stem, marks=[default_backend_only] * (path.stem in NOT_ON_EVT))
    for path in sorted(EXAMPLES.glob("*.mlir"))
]
ONE_LAUNCH = ["plain", "bias_gelu", "wgrad", "swiglu", "swiglu_quant", "dswiglu", "head_rmsnorm", "rope"]
ONE_LAUNCH += ["fp8_rowwise", "fp8_block", "moe_swiglu", "moe_fp8_bias", "moe_wgrad", "moe_fp8_wgrad"]
MOST_LAUNCHES = dict.fromkeys(ONE_LAUNCH, 1) | dict.fromkeys(["dgelu_dbias", "residual_rms", "logsumexp"], 2)


def sizes_near(program, **wanted):
    """The wanted sizes, each rounded up to the multiple that the program needs."""
    for quotient in program.function.facts.exact:
        (name,) = quotient.names
        wanted[name] += -wanted[name] % quotient.factored()[0].denominator
    defaults = checked_sizes(program.function, {})
    return {name: wanted.get(name, 3 if name in "BG" else size) for name, size in defaults.items()}


@pytest.mark.parametrize("fast_math", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_example(name, fast_math):
    program = Program.example(name, fast_math=fast_math)
    program.run(sizes_near(program, M=392, N=776, K=264), twice=True)
    program.run(sizes_near(program, M=131, N=77, K=45))
    if name in MOST_LAUNCHES:
        assert 1 <= program.kernel.launches <= MOST_LAUNCHES[name]


@pytest.mark.parametrize("name", ["swiglu_quant", "dgelu_dbias"])
def test_launches_is_what_the_gpu_runs(name):
    program = Program.example(name)
    tensors = program.tensors(program.inputs(mnk(512, 1024, 128)))
    results = program.kernel(*tensors)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        program.kernel(*tensors, out=results)
    driver = pytest.importorskip("cuda.bindings.driver")
    *_, count = driver.cuGraphGetNodes(driver.CUgraph(graph.raw_cuda_graph()))
    assert count == program.kernel.launches


@pytest.mark.parametrize("name", ["logsumexp", "cross_entropy"])
def test_the_logits_are_never_stored(name, m=2048, n=50257, k=64):
    kernel = Program.example(name).kernel
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device=DEVICE) / 2 for rows in (m, n))
    target = torch.randint(n, (m,), dtype=torch.int32, device=DEVICE)
    args = (x, w, target) if name == "cross_entropy" else (x, w)
    assert extra_bytes(lambda: kernel(*args)) < 0.05 * 2 * m * n
    logits = x.double() @ w.double().T
    picked = logits.gather(1, target.long()[:, None])[:, 0] if name == "cross_entropy" else 0
    torch.testing.assert_close(kernel(*args).double(), logits.logsumexp(1) - picked, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("form", ["cluster", "split"])
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "softmax", "per_token_fp8"])
def test_whole_rows_fed_back(name, form):
    program = Program.example(name, schedule={"row_reduce": form})
    for sizes in [(1, 1, 8), (131, 77, 45), (264, 1032, 72), (136, 2048, 64), (65, 2047, 16), (9, 0, 8)]:
        program.run(mnk(*sizes), twice=True)
    assert (program.kernel.launches == 1) == (form == "cluster")
    with pytest.raises(ValueError, match="needs N to be at most 2048, got 2056"):
        program.kernel(
            *(torch.empty(shape, dtype=torch.bfloat16, device=DEVICE) for shape in too_wide(program))
        )


def too_wide(program):
    return [
        [dim.evaluate(mnk(8, 2056, 8)) for dim in argument.type.shape]
        for argument in program.function.body.args
    ]

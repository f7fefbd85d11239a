"""`linear_cross_entropy`, with its programs run by the interpreter."""

import numpy as np
import pytest
import torch
from emulator import Emulated, on_device
from fgc.compiler import interpret, parse
from fgc.compiler.check import check
from fgc.compiler.driver.lowering import lower
from fgc.compiler.inputs import random_inputs
from fgc.frontends.torch import linear_cross_entropy, loss_chunks
from fgc.frontends.torch.loss_options import Form, LossOptions
from fgc.frontends.torch.loss_programs import LossPrograms
from loss_checks import OPTIONS, check_loss, check_ranks, problem, recorded_gemms, reference
from torch_checks import error

INTERPRETER = {"interpreter": True}


@pytest.fixture(autouse=True)
def gemms(monkeypatch):
    return recorded_gemms(monkeypatch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, dtype):
    options = OPTIONS[name]
    check_loss(
        *problem("cpu", dtype=dtype, ignore_index=options.get("ignore_index", -100)), INTERPRETER, **options
    )


@pytest.mark.parametrize("scale", [2, 500])
@pytest.mark.parametrize("name", ["plain", "label_smoothing", "softcap and z_loss"])
def test_one_chunk_leaves_the_weights_gemm_to_the_backward_pass(name, scale, gemms, monkeypatch):
    monkeypatch.setattr(loss_chunks, "most_in_one_chunk", lambda classes, width: 40)
    x, weight, target, bias = problem("cpu", scale=scale)
    check_loss(x, weight, target, bias, INTERPRETER, **OPTIONS[name])
    gemms.clear()
    found = linear_cross_entropy(x, weight.requires_grad_(), target, kernel_options=INTERPRETER)
    assert gemms == ["exponentials", *["repair"] * (scale == 500)]
    gemms.clear()
    first, second = (torch.autograd.grad(found, weight, retain_graph=True)[0] for _ in range(2))
    assert gemms == ["dw", "dw"] and torch.equal(first, second)


def test_a_step_takes_three_gemms_and_inference_one(gemms):
    x, weight, target, _ = problem("cpu", tokens=(16,))
    check_loss(x, weight, target, None, INTERPRETER)
    with torch.no_grad():
        linear_cross_entropy(x.requires_grad_(), weight, target, kernel_options=INTERPRETER)
    assert gemms == ["exponentials", "dx", "dw", "statistics"]


def test_a_frozen_weight_takes_no_gemm(gemms):
    x, weight, target, _ = problem("cpu", tokens=(16,))
    linear_cross_entropy(x.requires_grad_(), weight, target, kernel_options=INTERPRETER).backward()
    assert gemms == ["exponentials", "dx"]


@pytest.mark.parametrize(("scale", "again"), [(6, False), (30, True), (500, True)])
def test_any_logits(scale, again, gemms):
    found = check_loss(*problem("cpu", scale=scale), INTERPRETER)
    assert found > 1.5 * scale and gemms.count("exponentials") == 3 and ("repair" in gemms) == again


@pytest.mark.parametrize("name", ["plain", "label_smoothing", "z_loss"])
@pytest.mark.parametrize("scale", [2, 20, 500])
def test_the_device_repairs_an_overflow_with_no_wait(name, scale, gemms, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__bool__", None, raising=False)
    given = problem("cpu", scale=scale)
    leaves = [each.requires_grad_() for each in given[:2]]
    linear_cross_entropy(*given, kernel_options=INTERPRETER, **OPTIONS[name]).backward(inputs=leaves)
    assert [each for each in gemms if each != "repair"] == ["exponentials", "dx", "dw"] * 3
    assert ("repair" in gemms) == (scale > 2)
    monkeypatch.delattr(torch.Tensor, "__bool__")
    check_loss(*given, INTERPRETER, **OPTIONS[name])


@pytest.mark.parametrize("end", [0, 67])
def test_the_repairs_kernel_writes_only_its_rows(end):
    module = parse(LossPrograms(LossOptions(), torch.bfloat16, has_bias=False).repair.text)
    e, x, w, target, ends, slots, offset = random_inputs(module, {"M": 70, "N": 45, "K": 16}, 0)
    ends[:], slots[:], offset[:], rows = end, -1, 1.0, [3, 66] if end else []
    slots[rows] = rows
    args = e, x, w, target, ends, slots, offset
    stored, sums = on_device(e, padding=3), on_device(offset)
    Emulated(module, schedule={"tile_m": 64, "tile_n": 64})(
        stored, *map(on_device, args[1:]), out=[stored, sums], allowed=[sums, *(stored[i] for i in rows)]
    )
    wanted = interpret(module, *args)[1]
    check(module, args, [np.asarray(stored), np.concatenate([np.asarray(sums)[:end], wanted[end:]])])
    assert not np.isclose(np.asarray(sums)[end:], wanted[end:]).any()  # the other rows had no tiles


def test_exponentials_that_no_kernel_could_index_take_their_entries_in_parts(monkeypatch):
    monkeypatch.setattr(loss_chunks, "LONGEST_EXTENT", 5 * 40)
    check_loss(*problem("cpu"), INTERPRETER)


def test_the_rounding_of_the_target_s_entry_does_not_reach_the_input_s_gradient():
    x, weight, target, _ = problem("cpu", tokens=(200,), vocabulary=500, scale=0.5)
    (found,) = torch.autograd.grad(
        linear_cross_entropy(x.requires_grad_(), weight, target, kernel_options=INTERPRETER), x
    )
    (wanted,) = torch.autograd.grad(reference(wide := x.double(), weight.double(), target), wide)
    assert error(found, wanted) < 1.05 * error(wanted.bfloat16(), wanted)


def test_classes_that_a_bias_rules_out():
    x, weight, target, bias = problem("cpu")
    bias[0], target[target == 0] = -torch.inf, 1
    check_loss(x, weight, target, bias, INTERPRETER)


def test_a_loss_near_zero_keeps_its_digits():
    x = (weight := torch.eye(8, dtype=torch.bfloat16) * 5).clone().requires_grad_()
    found = linear_cross_entropy(x, weight, torch.arange(8), kernel_options=INTERPRETER)
    assert found.item() == pytest.approx(7 * torch.tensor(-25.0).exp().item(), rel=1e-5)


@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_with_nothing_to_learn_the_mean_is_nan_and_the_gradients_are_zero(tokens, dtype):
    x, weight, target, _ = problem("cpu", tokens=(tokens,), dtype=dtype)
    leaves = x.requires_grad_(), weight.requires_grad_()
    found = linear_cross_entropy(x, weight, target.fill_(-100), kernel_options=INTERPRETER)
    assert found.isnan() and not any(each.any() for each in torch.autograd.grad(found, leaves))


def test_a_target_out_of_range_gives_nan():
    x, weight, _, _ = problem("cpu", tokens=(3,))
    found = linear_cross_entropy(
        x, weight, torch.tensor([1, 37, -1]), reduction="none", kernel_options=INTERPRETER
    )
    assert found.isnan().tolist() == [False, True, True]


def test_tied_weights_under_autocast_and_torch_compile():
    _, weight, target, _ = problem("cpu", dtype=torch.float32)
    weight, ids = weight.requires_grad_(), target.clamp(min=0).flip(1)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step():
        with torch.autocast("cpu", torch.bfloat16):
            return linear_cross_entropy(weight[ids], weight, target, kernel_options=INTERPRETER)

    gradients = (
        torch.autograd.grad(each, weight)[0] for each in (step(), reference(weight[ids], weight, target))
    )
    assert error(*gradients) < 2**-6


@pytest.mark.parametrize(
    ("name", "backend"), [("softcap and z_loss", "aot_eager"), ("all", "aot_eager"), ("plain", "eager")]
)
def test_it_traces_whole_with_dynamic_sizes(name, backend):
    torch.compiler.reset()
    call = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    check_loss(*problem("cpu"), INTERPRETER, call, **OPTIONS[name])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_loss(*problem("cpu", tokens=(3, 7)), INTERPRETER, call, **OPTIONS[name])


@pytest.mark.parametrize(
    ("weighted", "flags"),
    [(True, {}), (True, {"is_one_chunk": True}), (False, {"may_hold": True}), (False, {})],
)
def test_the_fake_results_are_like_the_real_ones(weighted, flags):
    x, weight, target, bias = problem("cpu", tokens=(20,))
    options = LossOptions(stored=Form(), stored_element="f32", interpreter=True, **flags).encoded()
    weights = torch.ones(20) if weighted else None
    given = x, weight, target, bias, weights, weights, options, [True] * 3
    checks = "test_schema", "test_faketensor"
    assert set(torch.library.opcheck(torch.ops.fgc.loss_forward, given, test_utils=checks).values()) == {
        "SUCCESS"
    }


def test_no_program_materialises_the_logits():
    options = LossOptions(smoothing=0.1, form=Form(0.5, 2.0), stored=Form())
    programs = LossPrograms(options, torch.bfloat16, has_bias=True)
    names = (
        "target_logit",
        "statistics",
        "exponentials",
        "logit_gradient",
        "input_gradient",
        "repair",
    )
    every = *(getattr(programs, name) for name in names), programs.weight_gradients[1]
    plans = [lower(parse(each.text)).plan for each in every]
    workspace = (each for plan in plans for each in plan.buffers if each.role == "workspace")
    assert not any("N" in size.names for each in workspace for size in each.shape)
    assert [len(each.in_place) for each in plans[-2:]] == [1, 1]


@pytest.mark.parametrize(
    ("changed", "kind", "message"),
    [
        ({"reduction": "max"}, ValueError, "reduction needs"),
        ({"softcap": 0.0}, ValueError, "softcap a positive number"),
        ({"kernel_options": {"tuned": True}}, ValueError, "no kernel option 'tuned'"),
        ({"kernel_options": {}}, RuntimeError, "need a GPU"),
        ({"weight": torch.zeros(37, 16)}, TypeError, "both bfloat16 or both float16"),
        ({"target": torch.zeros(2, 20)}, TypeError, "class numbers"),
        (
            {"target": torch.zeros(40, dtype=torch.int64)},
            ValueError,
            r"got \(2, 20, 16\), \(37, 16\), \(40,\)",
        ),
        ({"bias": torch.zeros(3)}, ValueError, r"bias needs the shape \(37,\)"),
    ],
)
def test_mistakes(changed, kind, message):
    given = dict(zip(("input", "weight", "target", "bias"), problem("cpu"), strict=True))
    with pytest.raises(kind, match=message):
        linear_cross_entropy(**given | {"kernel_options": INTERPRETER} | changed)


def test_data_and_tensor_parallelism_on_four_ranks(tmp_path):
    check_ranks("cpu", tmp_path)

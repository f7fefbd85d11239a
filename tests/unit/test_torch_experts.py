"""`register_experts`, with its programs run by the interpreter.

Inductor is slow to build for the CPU, so only the GPU tests run its code.
"""

import json
import runpy
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from experts_checks import KINDS, MODELS, check_experts, check_moe_model, experts, moe_model, results, routed
from fgc.compiler import CompileError
from fgc.compiler.driver.lowering import lower
from fgc.frontends.torch import ops, private, register_experts
from functorch.compile import make_boxed_func
from fused_ends import fused
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Each run of a program: its name, the program, and weak references to its results."""
    register_experts(kernel_options={"interpreter": True})
    ran, call = [], ops.FusedProgram.__call__

    def noted(program, *arguments):
        found = call(program, *arguments)
        name = program.text.partition("(")[0].removeprefix("epi.func @experts_")
        ran.append((name, program, [weakref.ref(each.untyped_storage()) for each in found]))
        return found

    monkeypatch.setattr(ops.FusedProgram, "__call__", noted)
    return ran


def summary(calls):
    """Each program's name, with its number of results."""
    return " ".join(f"{name}:{len(found)}" for name, _, found in calls)


@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients(kind):
    module = experts(kind)
    for gradient in check_experts(module, *routed(module))[3:]:
        assert gradient[0].any() and not gradient[1].any()


@pytest.mark.parametrize("name", MODELS)
def test_unmodified_models(name, calls):
    check_moe_model(*moe_model(name))
    assert summary(calls).startswith("up:2 down:1 dh:3")


def test_f16_with_odd_widths_and_strided_inputs():
    module = experts("interleaved", dtype=torch.float16, hidden=13, inner=7)
    x, index, s = routed(module, top_k=3)
    check_experts(module, x.T.contiguous().T, index.int().T.contiguous().T, s.float())


def test_autocast_keeps_the_types_of_the_result_and_the_gradients():
    module = experts("interleaved")
    x, index, s = routed(module)
    wanted = results(module, x, index, s)
    with torch.autocast("cpu", torch.bfloat16):
        got = results(module.float(), x.float(), index, s.float())
    assert {each.dtype for each in got} == {torch.float32}
    assert all(torch.equal(ours.bfloat16(), theirs) for ours, theirs in zip(got, wanted, strict=True))


def test_choices_of_no_expert_add_nothing():
    module = experts("interleaved")
    x, index, s = routed(module)
    index[::3, 0], index[3], index[4, 1], index[5, 1] = module.num_experts, module.num_experts, -1, 2**32
    result, dx, ds, *_ = check_experts(module, x, index, s)
    assert not result[3].any() and not dx[3].any() and not ds[::3, 0].any()
    assert not any(each.any() for each in results(module, x, torch.full_like(index, 5), s))


def test_no_tokens():
    module = experts("interleaved")
    x, index, s = routed(module, tokens=0)
    result, *gradients = results(module, x, index, s)
    assert result.shape == x.shape and not any(each.any() for each in gradients)
    assert [each.shape for each in gradients] == [each.shape for each in (x, s, *module.parameters())]


@pytest.mark.parametrize(
    ("learns", "programs"),
    [
        ("x s", "up:2 down:1 dh:2 ds:1 dx:1"),
        ("s", "up:2 down:1 dh:1 ds:1"),
        ("gate_up_proj", "up:2 down:1 dh:1 dw_up:1"),
        ("down_proj", "up:2 down:1 dh:1 dw_down:1"),
        ("down_proj_bias", "up:2 down:1 db_down:1"),
        ("", "up:1 down:1"),
    ],
)
def test_what_is_frozen_is_not_computed(learns, programs, calls):
    module = experts("interleaved")
    x, index, s = routed(module)
    for name, each in (("x", x), ("s", s), *module.named_parameters()):
        each.requires_grad_(name in learns.split())
    check_experts(module, x, index, s)
    assert summary(calls) == programs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_stores_no_h(mode, calls):
    module = experts("stacked", activation="gelu")
    given = routed(module)
    with mode():
        result = module(*given)
    assert summary(calls) == "up:1 down:1"
    assert torch.equal(result, module(*given))


def test_a_is_not_kept_and_h_is_freed_before_the_up_projection_s_gradient(calls, monkeypatch):
    module = experts("stacked")
    result = module(*routed(module))
    (a, h), alive, call = calls[0][2], [], ops.FusedProgram.__call__
    assert a() is None
    monkeypatch.setattr(
        ops.FusedProgram, "__call__", lambda *args: alive.append(h() is not None) or call(*args)
    )
    result.sum().backward()
    assert summary(calls[2:]) == "dh:3 dw_down:1 dx:1 dw_up:1"
    assert alive == [True, True, False, False]


def selective():
    return create_selective_checkpoint_contexts([torch.ops.fgc.run.default])


@pytest.mark.parametrize(
    ("options", "ups"), [({}, 2), ({"context_fn": selective}, 1), ({"use_reentrant": True}, 2)]
)
def test_checkpointing(options, ups, calls):
    module = experts("stacked")
    x, index, s = routed(module)
    leaves = x, s, *module.parameters()
    checkpoint(module, x, index, s, **{"use_reentrant": False} | options).sum().backward()
    assert [name for name, *_ in calls].count("up") == ups
    wanted = torch.autograd.grad(module(x, index, s).sum(), leaves)
    assert all(torch.equal(leaf.grad, each) for leaf, each in zip(leaves, wanted, strict=True))


def test_nothing_waits_for_the_device():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.update(op.tags)
            return op(*args, **(kwargs or {}))

    module, seen = experts("interleaved"), set()
    given = routed(module)
    with Watch():
        results(module, *given)
    assert seen and seen.isdisjoint({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


@pytest.mark.parametrize("kind", KINDS[:2])
def test_kernels_when_operands_are_gathered_in_place(kind, calls):
    """Only the rows that are summed for each token have a full-size workspace."""
    module = experts(kind, hidden=64, inner=272)
    results(module, *routed(module))
    plans = {name: lower(fused(program.text)).plan for name, program, _ in calls}
    kernels = {"up": 1, "down": 2, "dh": 3, "dw_down": 1, "dx": 2, "dw_up": 1}
    kernels |= {"db_up": 1, "db_down": 2, "ds": 2} if module.has_bias else {}
    assert {name: len(plan.launches) for name, plan in plans.items()} == kernels
    wide = [
        name
        for name, plan in plans.items()
        for each in plan.buffers
        if each.role == "workspace" and str(each.element) == "bf16"
    ]
    assert wide == (["down", "db_down", "dx"] if module.has_bias else ["down", "dx"])


def test_a_changed_gate_is_read_again():
    module = experts("interleaved")
    given = routed(module)
    for module.limit in (1.5, 0.25):
        check_experts(module, *given)
    module._apply_gate = lambda h: F.rms_norm(h[:, :16].tanh_() * h.view(len(h), 16, 2)[..., 1], [16])
    wanted = module(*given)
    module.config._experts_implementation = "batched_mm"
    torch.testing.assert_close(module(*given), wanted, rtol=0.05, atol=0.05)


def test_fast_math_is_an_option_of_the_name(calls):
    register_experts("fgc-fast", kernel_options={"interpreter": True, "fast_math": True})
    module = experts("stacked")
    module(*routed(module))
    module.config._experts_implementation = "fgc-fast"
    module(*routed(module))
    assert [json.loads(each.encoded)["options"]["fast_math"] for _, each, _ in calls] == [0, 0, 1, 1]


def test_one_graph_serves_every_length_and_every_equal_layer():
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    call = torch.compile(lambda m, *given: m(*given), backend=counter, fullgraph=True, dynamic=True)
    for tokens, limit in ((7, 1.5), (33, 1.5), (19, 0.25)):
        module = experts("interleaved")
        module.limit = limit
        check_experts(module, *routed(module, tokens), lambda *given, module=module: call(module, *given))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1] < counts[2]


def test_two_gates_in_one_graph_with_a_checkpoint():
    first, second = experts("interleaved"), experts("stacked")

    def both(x, index, s):
        return second(checkpoint(first, x, index, s, use_reentrant=False), index, s)

    given, call = routed(first), torch.compile(both, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, results(first, *given, call), results(first, *given, both)))


def test_a_whole_model_under_the_backend(monkeypatch, calls):
    monkeypatch.setattr(private, "generate", lambda graph, inputs, **options: make_boxed_func(graph.forward))
    model, ids = moe_model("Qwen3Moe")
    check_moe_model(model, ids, torch.compile(model, backend="fgc", fullgraph=True))
    assert summary(calls) == "up:2 down:1 dh:3 dw_down:1 dx:1 dw_up:1"


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (lambda h: h[:, :16].cumsum(1), "in the gate of Qwen3MoeExperts: fgc cannot compute cumsum"),
        (lambda h, gain=torch.ones(16): h[:, :16] * gain, "uses no tensor but its input"),  # noqa: B008
        (lambda h: h[:, :16] + torch.ones(len(h), 1), "does not depend on the number of rows"),
        (lambda h: h.relu(), "the width of the down projection's input"),
    ],
)
def test_gates_that_are_refused(gate, message):
    module = experts("stacked")
    module._apply_gate = gate
    with pytest.raises(CompileError, match=message):
        module(*routed(module))


def test_arguments_that_are_refused():
    module = experts("stacked")
    x, index, s = routed(module)
    for fault, message, given in (
        (TypeError, "hidden_states is torch.float32", (x.float(), index, s)),
        (TypeError, "gate_up_proj is torch.bfloat16", (x.half(), index, s)),
        (TypeError, "needs int32 or int64", (x, index.float(), s)),
        (TypeError, "top_k_index needs to be on cpu", (x, index.to("meta"), s)),
        (ValueError, r"got \(19, 24\), \(19, 2\) and \(19, 1\)", (x, index, s[:, :1])),
        (ValueError, r"gate_up_proj needs the shape \(5, 32, 8\)", (x[:, :8], index, s)),
    ):
        with pytest.raises(fault, match=message):
            module(*given)
    with pytest.raises(ValueError, match="no kernel option 'tuned'"):
        register_experts(kernel_options={"tuned": True})
    register_experts()
    with pytest.raises(RuntimeError, match="need a GPU"):
        module(x, index, s)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_only_registering_needs_transformers(monkeypatch):
    for name in [each for each in sys.modules if each.partition(".")[0] == "transformers"]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("experts_gate", "experts_programs", "experts_layer", "experts"):
        names = runpy.run_module(f"fgc.frontends.torch.{name}")
    with pytest.raises(ImportError, match="transformers"):
        names["register_experts"]()

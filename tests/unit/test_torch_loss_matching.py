"""How the backend finds a linear layer's cross-entropy, with its programs run by the interpreter."""

import copy

import loss_spellings as spellings
import pytest
import torch
import torch.nn.functional as F
import transformers
from fgc.frontends.torch import loss_fusing, ops, private, report
from fgc.frontends.torch.choosing import Settings
from functorch.compile import make_boxed_func
from loss_checks import problem, recorded_gemms
from loss_spellings import AGAIN, AT_ONCE, FUSED, ONE, STORED, check_spelling, flat, losses_in_report
from torch_checks import error, run_as_it_is

OPTIONS = {"interpreter": True, "any_size": True}


@pytest.fixture(autouse=True)
def gemms(monkeypatch):
    torch.compiler.reset()
    report(clear=True)
    return recorded_gemms(monkeypatch)


def rewritten(fn, decisions=None, **keywords):
    """With only the loss's rewrite, which spares AOTAutograd's and Inductor's time."""

    def backend(graph, inputs):
        found, wrap = loss_fusing.fuse_losses(graph, Settings(interpreter=True, any_size=True))
        ([] if decisions is None else decisions).extend(found)
        return wrap(graph.forward)

    return torch.compile(fn, backend=backend, fullgraph=True, **keywords)


@pytest.fixture
def compiled(monkeypatch):
    """The whole backend, but for Inductor's code."""
    monkeypatch.setattr(private, "generate", run_as_it_is)
    return lambda fn, **keywords: torch.compile(
        fn, backend="fgc", options=OPTIONS, fullgraph=True, **keywords
    )


def inputs(**changed):
    x, weight, target, bias = problem("cpu", **{"tokens": (2, 12), **changed})
    return x, weight, bias, target


def each_of(functions):
    return pytest.mark.parametrize("fn", functions, ids=lambda fn: fn.__name__)


@pytest.mark.parametrize(("tokens", "dynamic"), [((2, 6), False), ((2, 12), False), ((2, 12), True)])
@each_of([spellings.nanogpt, spellings.masked, spellings.both_losses])
def test_what_runs_was_built_with_the_graph(fn, tokens, dynamic, monkeypatch):
    built, ran, call = [], [], ops.FusedProgram.__call__

    def recorded(self, tensors, *rest):
        ran.append((self.encoded, self._sizes(tensors)))
        return call(self, tensors, *rest)

    def serves(shapes, sizes):
        return all(
            sizes[name] in (size if isinstance(size, range) else [size]) for name, size in shapes.items()
        )

    monkeypatch.setattr(ops, "build_all", built.extend)
    monkeypatch.setattr(ops.FusedProgram, "__call__", recorded)
    check_spelling(fn, rewritten(fn, dynamic=dynamic), inputs(tokens=tokens))
    assert {each[0] for each in ran} == {each[0] for each in built}
    assert all(any(own == text and serves(shapes, sizes) for own, shapes, _ in built) for text, sizes in ran)


@each_of(FUSED)
def test_spellings(fn, gemms):
    call = rewritten(fn, decisions := [])
    check_spelling(fn, call, inputs())
    assert decisions and all(each.fused for each in decisions), decisions
    assert all(
        FUSED[fn][0] in each.reason and (STORED in each.reason) == (STORED in FUSED[fn]) for each in decisions
    ), decisions
    assert set(gemms) == {"exponentials", "dx", "dw"}
    check_spelling(fn, call, inputs(), every_result=True)
    check_spelling(fn, call, inputs(scale=500))


@each_of([spellings.shifted, spellings.z_loss, spellings.masked])
def test_one_graph_serves_dynamic_sizes(fn, compiled):
    call = compiled(fn, dynamic=True)
    check_spelling(fn, call, inputs(), every_result=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_spelling(fn, call, inputs(tokens=(3, 7)))
    assert [AT_ONCE in each.reason for each in losses_in_report()] == [True]


def test_axes_that_share_a_symbol():
    call = rewritten(spellings.nanogpt, decisions := [], dynamic=True)
    check_spelling(spellings.nanogpt, call, inputs(tokens=(5, 5)))
    assert decisions[0].fused


def test_a_factor_that_changes(compiled):
    call = compiled(lambda x, w, b, t, factor: flat(F.linear(x, w) * factor, t))
    for factor in (0.5, 0.25, 2.0):
        check_spelling(
            lambda *given, factor=factor: flat(F.linear(*given[:2]) * factor, given[3]),
            lambda *given, factor=factor: call(*given, factor),
            inputs(),
        )
    assert [each.fused for each in losses_in_report()] == [True] * 3


def test_under_autocast_and_without_gradients(compiled, gemms):
    call, given = compiled(spellings.capped), inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        check_spelling(spellings.capped, call, given, every_result=True)
        gemms.clear()
        with torch.no_grad():
            loss, logits = call(*given)
    wanted = spellings.capped(*given)
    assert error(loss, wanted[0]) < 2**-8 and error(logits, wanted[1]) < 2**-7
    assert set(gemms) == {"statistics"} and ONE in losses_in_report()[-1].reason


def test_float16_takes_a_fourth_gemm():
    for fn in (spellings.unmasked_z_loss, spellings.both_losses):
        check_spelling(fn, rewritten(fn, decisions := []), inputs(dtype=torch.float16), every_result=True)
        assert AGAIN in decisions[0].reason


def test_unused_logits_cost_the_backward_graph_nothing(compiled, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        private, "generate", lambda graph, *_, **__: graphs.append(graph) or make_boxed_func(graph)
    )
    check_spelling(spellings.causal, compiled(spellings.causal), inputs())
    values = [each.meta.get("val") for each in graphs[-1].graph.nodes]
    assert len(graphs) == 2 and max(each.numel() for each in values if torch.is_tensor(each)) == 37 * 16
    assert not any("mm" in str(each.target) for graph in graphs for each in graph.graph.nodes)


def test_held_exponentials_serve_a_second_backward_pass():
    x, weight, bias, target = inputs()
    found = rewritten(spellings.log_probabilities)(x.requires_grad_(), weight, bias, target)
    wanted = spellings.log_probabilities(x.float(), weight.float(), bias, target)
    for given in torch.randn(2, *target.shape):
        assert (
            error(*(torch.autograd.grad(each, x, given, retain_graph=True)[0] for each in (found, wanted)))
            < 2**-7
        )


def test_returned_logits_can_be_changed_in_place():
    def halved(fn):
        return lambda *given: (lambda loss, logits: (loss, logits.mul_(0.5)))(*fn(*given))

    check_spelling(
        halved(spellings.nanogpt), halved(rewritten(spellings.nanogpt)), inputs(), every_result=True
    )


def test_a_model_with_tied_weights_a_cap_and_an_odd_vocabulary(compiled):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 0}
    config = transformers.Gemma2Config(vocab_size=37, final_logit_softcapping=2.0, use_cache=False, **sizes)
    ours, ids = transformers.Gemma2ForCausalLM(config).bfloat16(), torch.randint(1, 37, (2, 12))
    exact = copy.deepcopy(ours).float()
    results = [each(input_ids=ids, labels=ids, num_items_in_batch=40) for each in (compiled(ours), exact)]
    for each in results:
        (each.loss + each.logits.float().square().mean()).backward()
    assert error(results[0].loss, results[1].loss) < 2**-8
    assert error(ours.lm_head.weight.grad, exact.lm_head.weight.grad) < 2**-6
    assert "fused 24 x 37 x 16 in lm_head: its cross-entropy in three GEMMs" in str(report())


def relu_first(x, w, b, t):
    return flat(F.linear(x, w).relu(), t)


def distilled(x, w, b, t):
    logits = F.linear(x, w).float()
    return flat(logits, t) + logits.square().mean()


def class_weights(x, w, b, t):
    return flat(F.linear(x, w), t, weight=b.detach().float().abs())


def soft_targets(x, w, b, t):
    return F.cross_entropy(F.linear(x, w)[0].float(), b.detach().float().softmax(0).expand(12, -1))


def own_labels(x, w, b, t):
    logits = F.linear(x, w)
    return flat(logits, (logits[..., 0] > -1e9).long())


def banned_class(x, w, b, t):
    logits = F.linear(x, w)
    logits[..., 0] = -9.0
    return flat(logits, t)


def overwritten_input(x, w, b, t):
    x = x * 1
    logits = F.linear(x, w.detach())
    x.mul_(2)
    return flat(logits, t) + x.float().mean()


def other_logits_returned(x, w, b, t):
    logits = F.linear(x, w)
    return flat(logits, t), logits[:, -1]


def tokens_as_classes(x, w, b, t):
    return F.cross_entropy(F.linear(x, w).float(), torch.zeros(2, 37, dtype=torch.int64))


LEFT = {
    relu_first: "relu is not a cast",
    distilled: "square also sends a gradient to the logits",
    class_weights: "a weight for each class",
    soft_targets: "probabilities",
    own_labels: "needed before the targets are known",
    banned_class: "setitem also sends a gradient",
    overwritten_input: "an operand is changed in place",
    other_logits_returned: "the logits that are returned",
    tokens_as_classes: "its classes are not",
}


@each_of(LEFT)
def test_what_is_left_has_its_reason(fn, gemms):
    check_spelling(fn, rewritten(fn, decisions := []), inputs(), every_result=True)
    assert [(each.fused, LEFT[fn] in each.reason) for each in decisions] == [(False, True)] and not gemms


def test_a_mask_that_changes_after_the_loss_is_not_read_early():
    def fn(x, w, b, t):
        mask = torch.ones(24)
        losses = flat(F.linear(x, w), t, reduction="none")
        mask[::2] = 0
        return (losses * mask).sum()

    check_spelling(fn, rewritten(fn), inputs())


def test_a_graph_break_before_the_loss_is_named(compiled):
    x, weight, _, target = inputs()
    assert error(compiled(flat)(logits := F.linear(x, weight), target), flat(logits, target)) < 1e-6
    assert "left 24 x 37 in loss_spellings.py" in str(report()) and "graph break" in str(report())


def test_a_gather_alone_is_no_loss():
    call = rewritten(lambda x, w, b, t: F.linear(x, w).gather(-1, t.clamp(min=0)[..., None]), decisions := [])
    assert call(*inputs()).shape == (2, 12, 1) and not decisions


def decided(*given):
    """By the estimate. The graph does not run."""
    decisions = []

    def backend(graph, inputs):
        decisions.extend(loss_fusing.fuse_losses(graph, Settings(interpreter=True))[0])
        return lambda *inputs: [None]

    torch.compile(lambda x, w, t: flat(F.linear(x, w), t), backend=backend)(*given)
    return decisions[0]


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((8192, 50257, 768), torch.bfloat16, AT_ONCE),
        ((8192, 50257, 768), torch.float16, AGAIN),
        ((8192, 128256, 2048), torch.float16, "a fourth GEMM would take longer"),
        ((1024, 1000, 768), torch.bfloat16, "too small"),
        ((8192, 50257, 764), torch.bfloat16, "K = 764"),
        ((8192, 50257, 768), torch.float32, "torch.float32"),
    ],
)
def test_only_what_gains_is_fused(shape, dtype, reason):
    m, n, k = shape
    x, weight = torch.empty(1, m, k, dtype=dtype), torch.empty(n, k, dtype=dtype, requires_grad=True)
    decision = decided(x, weight, torch.zeros(1, m, dtype=torch.int64))
    assert reason in decision.reason and decision.shape == shape


@pytest.mark.parametrize(("most", "is_fused"), [(65536, True), (256, False)])
def test_a_short_first_call_does_not_decide(most, is_fused):
    x, target = torch.empty(1, 16, 8, dtype=torch.bfloat16), torch.zeros(1, 16, dtype=torch.int64)
    for each in (x, target):
        torch._dynamo.mark_dynamic(each, 1, min=2, max=most)
    assert decided(x, torch.empty(50257, 8, dtype=x.dtype, requires_grad=True), target).fused == is_fused

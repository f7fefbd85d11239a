"""What the backend takes and builds: for dynamic sizes, for decoding, and beyond one matmul's epilogue."""

import pytest
import torch
import torch.nn.functional as F
from fgc.compiler import parse
from fgc.compiler.driver import lowering as driver
from fgc.compiler.driver.variants import variants_of
from fgc.frontends.torch import checkpoints, choosing, ops, private, profit, report
from functorch.compile import make_boxed_func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_checks import assert_close, error, fused, normal

ANY_SIZE = {"interpreter": True, "any_size": True}


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that Inductor would get."""
    torch.manual_seed(0)
    report(clear=True)
    seen = []

    def generate(graph, inputs, **options):
        seen.append(graph.graph)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr(private, "generate", generate)
    return seen


def compiled(fn, options=ANY_SIZE):
    torch.compiler.reset()
    return torch.compile(fn, backend="fgc", options=options, fullgraph=True)


def decide(fn, *shapes, dynamic=(), bound=None, options={"interpreter": True}):  # noqa: B006
    """At sizes that are too large to run here. `dynamic` has axes of the first argument."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        args = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        for axis in dynamic:
            torch._dynamo.mark_dynamic(args[0], axis, **({"min": 2, "max": bound} if bound else {}))
        compiled(fn, options)(*args)
    return report(clear=True)


def check(fn, *shapes):
    args = [normal(*each, scale=0.3) for each in shapes]
    got, wanted = compiled(fn)(*args), fn(*(each.float() for each in args))
    for own, reference in zip(got, wanted, strict=True):
        assert_close(own, reference, 2**-5)
    return report(clear=True)


def gelu_layer(x, w):
    return F.gelu(F.linear(x, w))


def test_the_first_calls_size_does_not_decide():
    assert not decide(gelu_layer, (200, 768), (3072, 768))[0].fused
    found = [decide(gelu_layer, (rows, 768), (3072, 768), dynamic=[0])[0] for rows in (200, 8192)]
    assert found[0].fused and (found[0].reason, found[0].program) == (found[1].reason, found[1].program)
    assert decide(gelu_layer, (2, 100, 768), (3072, 768), dynamic=[0, 1])[0].reason == found[0].reason


def test_a_bound_on_the_size_counts():
    assert "too small" in decide(gelu_layer, (200, 768), (3072, 768), dynamic=[0], bound=400)[0].reason


def test_whole_rows_are_not_fused_where_the_size_may_be_small():
    def fn(x, w):
        return F.linear(x, w).float().softmax(-1).bfloat16()

    assert "sum" in decide(fn, (8192, 1024), (1024, 1024))[0].reason
    (dynamic,) = decide(fn, (8192, 1024), (1024, 1024), dynamic=[0])
    assert not dynamic.fused


def test_every_variant_of_a_dynamic_size_is_built_beforehand(monkeypatch):
    built = []
    monkeypatch.setattr(ops, "compile", lambda module, shapes, **options: built.append((module, shapes)))
    monkeypatch.setattr(choosing, "why_no_kernels", lambda device: None)
    monkeypatch.setattr(choosing, "why_no_estimates", lambda device: None)
    try:
        decide(gelu_layer, (8192, 768), (3072, 768), dynamic=[0], options={})
        decide(gelu_layer, (40, 768), (3072, 768), dynamic=[0], bound=64, options={})
    finally:
        ops.program.cache_clear()
    (module, shapes), (_, bounded) = built
    variants = variants_of(module, shapes)
    taken = {variants.for_contiguous({"M": rows}) for rows in (2, 40, 129, 200, 777, 8192, 50000, 300000)}
    assert len(taken) > 3 and taken <= set(variants.wanted())
    assert bounded == [{"M": range(2, 65)}]


def rotated(q, cos, sin):
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize("batch", [1, 16])
def test_decoding_with_a_static_cache_fuses(batch):
    def step(x, wq, wk, gate, up, cache, cos, sin):
        q, k = (rotated(F.linear(x, w).view(batch, -1, 1, 64), cos, sin) for w in (wq, wk))
        cache.index_copy_(2, torch.full((1,), 5), k)
        h = F.scaled_dot_product_attention(q, cache, cache, enable_gqa=True).reshape(batch, -1)
        return F.silu(F.linear(h, gate)) * F.linear(h, up)

    weights = (2048, 2048), (512, 2048), (8192, 2048), (8192, 2048)
    query, gated = decide(step, (batch, 2048), *weights, (batch, 8, 256, 64), (64,), (64,))
    assert query.fused and "cat" in query.reason and gated.fused and query.products == gated.products == 2


def test_an_unaligned_head_gets_one_padded_gradient(graphs, monkeypatch):
    def loss(x, w):
        return F.linear(x, w).float().logsumexp(-1).sum()

    monkeypatch.setattr(profit, "_SHORTEST_MATMUL", 0)
    monkeypatch.setattr(profit, "_THIN_ROWS", 0)
    monkeypatch.setattr(profit, "_UNALIGNED_LEAD", 1e6)  # as at a real vocabulary's size
    strides, call = [], ops.FusedProgram.__call__
    monkeypatch.setattr(
        ops.FusedProgram, "__call__", lambda *args: strides.append(args[1][0].stride()) or call(*args)
    )
    args = [normal(*each, scale=0.3).requires_grad_() for each in ((48, 32), (101, 32))]
    exact = [each.detach().float().requires_grad_() for each in args]
    got = torch.autograd.grad(compiled(loss, {"interpreter": True})(*args), args)
    assert max(map(error, got, torch.autograd.grad(loss(*exact), exact))) < 2**-6
    assert len(fused("backward")) == 2 and strides[-2:] == [(104, 1)] * 2
    assert len(graphs[-1].find_nodes(op="call_function", target=torch.ops.aten.constant_pad_nd.default)) == 1


def test_an_operand_that_was_padded_for_another_matmul_is_not_padded_again(graphs):
    def fn(g, x, w):
        g = g.exp()
        return (g.T @ x).relu(), torch.cat([g, g.new_zeros(16, 3)], 1) @ w

    assert check(fn, (16, 21), (16, 32), (24, 8))[0].fused
    names = [str(each.target) for each in graphs[0].nodes]
    assert sum("pad" in each or "cat" in each for each in names) == 1 and "aten.as_strided.default" in names


def test_a_gate_for_each_sample_is_fused():
    def fn(x, w, gate, rest):
        return (rest + gate[:, None] * F.linear(x, w),)

    (decision,) = decide(fn, (64, 256, 1152), (1152, 1152), (64, 1152), (64, 256, 1152))
    assert decision.fused and decision.reason.startswith("mul, add")


def test_v_is_stored_alone_where_q_and_k_are_rotated():
    def fn(x, w, cos, sin):
        q, k, v = (each.transpose(1, 2) for each in F.linear(x, w).unflatten(-1, (3, -1, 64)).unbind(2))
        return (F.scaled_dot_product_attention(rotated(q, cos, sin), rotated(k, cos, sin), v),)

    (large,) = decide(fn, (16, 1024, 768), (2304, 768), (1024, 64), (1024, 64))
    results = parse(large.program).ops.first.returned
    assert [str(each.type) for each in results] == ["tensor<16 x 1024 x 12 x 64 x bf16>"] * 3
    assert check(fn, (2, 8, 32), (384, 32), (8, 64), (8, 64))[0].fused


def projections(x, wq, wk, wv):
    return F.linear(x, wq).tanh(), F.linear(x, wk).relu(), F.linear(x, wv)


def input_gradients(dq, dk, dv, wq, wk, wv, rest):
    return (rest + dv @ wv + dk @ wk + dq @ wq,)


def adapted(x, w, down, up):
    return ((F.linear(x, w) + F.linear(F.linear(x, down), up) * 2.0).relu(),)


@pytest.mark.parametrize(
    ("fn", "shapes", "products"),
    [
        (projections, [(2, 8, 32), (64, 32), (32, 32), (16, 32)], 3),
        (input_gradients, [(2, 8, 64), (2, 8, 16), (2, 8, 16), (64, 32), (16, 32), (16, 32), (2, 8, 32)], 3),
        (adapted, [(2, 8, 32), (64, 32), (8, 32), (64, 8)], 2),
    ],
)
def test_matmuls_share_a_launch(fn, shapes, products):
    together = check(fn, *shapes)[0]
    launches = [each for each in driver.scheduled(parse(together.program)).kernels if not each.attr("joined")]
    assert together.products == products and len(launches) == 1


def test_a_term_that_needs_the_first_matmul_is_not_moved_before_it():
    def fn(x, w, other):
        first = x @ w
        return (first + first.relu() @ other,)

    assert {each.products for each in check(fn, (16, 32), (32, 32), (32, 32))} == {1}


def by_channel(x, make, n, k):
    w, scales = make(torch.int8, n, k), make(x.dtype, n)
    return lambda x: F.linear(x, w.to(x.dtype)) * scales


def in_groups(x, make, n, k):
    w, scales = make(torch.int32, n, k // 8), make(x.dtype, n, k // 32)
    return lambda x: F.linear(x, checkpoints.compressed_tensors(w, scales, group_size=32))


def by_table(x, make, n, k):
    w, table, scales = (
        make(torch.uint8, n, k // 2),
        make(torch.float32, 16),
        make(torch.float32, n, k // 64, 1),
    )

    def layer(x):
        codes = torch.stack([w >> 4, w & 15], -1).view(n, -1, 64)
        return F.linear(x, (table[codes.long()] * scales).view(n, k).to(x.dtype))

    return layer


def as_first_operand(x, make, n, k):
    w = make(torch.float8_e4m3fn, n, k)
    return lambda x: (w.to(x.dtype) @ x.T).T.relu()


def gated(x, make, n, k):
    gate, up = in_groups(x, make, n, k), in_groups(x, make, n, k)
    return lambda x: F.silu(gate(x)) * up(x)


def three_widths(x, make, n, k):
    layers = [in_groups(x, make, width, k) for width in (n, n // 2, n // 4)]
    return lambda x: torch.cat([each(x) for each in layers], -1)


def random_weights(dtype, *shape):
    if dtype.is_floating_point:
        return (torch.randn(shape) * 0.02).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


@pytest.mark.parametrize(
    ("layer", "products"),
    [(by_channel, 1), (in_groups, 1), (by_table, 1), (as_first_operand, 1), (gated, 2), (three_widths, 3)],
)
def test_a_weight_is_dequantised_in_the_kernel(layer, products, graphs):
    x = normal(8, 128)
    fn = layer(x, random_weights, 64, 128)
    assert_close(compiled(fn)(x), fn(x).float(), 2**-5)
    (decision,) = report(clear=True)
    assert "dequantising" in decision.reason and decision.products == products
    assert sum(not each.attr("joined") for each in driver.scheduled(parse(decision.program)).kernels) == 1
    left = (node.meta.get("val") for node in graphs[-1].nodes)
    assert not any(getattr(each, "dtype", None) == x.dtype and each.numel() == 64 * 128 for each in left)


def test_a_gate_on_dynamic_sizes_is_fused_while_its_halves_have_whole_words():
    def layer(x, *tensors):
        gate, up = F.linear(x, checkpoints.awq(*tensors, group_size=32)).chunk(2, -1)
        return gate * up

    torch.compiler.reset()
    fn, x = torch.compile(layer, backend="fgc", options=ANY_SIZE, dynamic=True), normal(8, 128)
    for words in (6, 5):
        packed = (random_weights(torch.int32, rows, words) for rows in (128, 4))
        args = x, *packed, random_weights(x.dtype, 4, 8 * words)
        assert_close(fn(*args), layer(*args).float(), 2**-5)
    whole, cut = report()
    assert "an operand's dequantising and mul" in whole.reason and "mul" not in cut.reason


def test_the_report_says_when_inductor_dequantises():
    x, w = normal(8, 128), random_weights(torch.int8, 64, 128)

    def fn(x):
        return F.linear(x, w.float().sin().to(x.dtype)).relu()  # too many instructions for a prologue

    assert_close(compiled(fn)(x), fn(x).float(), 2**-5)
    (decision,) = report(clear=True)
    assert decision.fused and "Inductor dequantises an operand, as it would need a second" in decision.reason


def test_a_weight_that_is_returned_or_no_smaller_stays_with_inductor():
    def fn(x, packed, master):
        w = packed.to(x.dtype)
        return F.linear(x, w).relu(), F.linear(x.neg(), master.to(x.dtype)).relu(), w

    compiled(fn)(normal(8, 128), random_weights(torch.int8, 64, 128), torch.randn(32, 128))
    assert [(each.fused, "dequantis" in each.reason) for each in report()] == [(True, False)] * 2


@pytest.mark.parametrize(("tokens", "is_taken"), [(1, True), (256, True), (65536, False)])
def test_dequantising_in_every_tile_pays_only_with_few_tokens(tokens, is_taken):
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(tokens, 4096, dtype=torch.bfloat16)
        fn = in_groups(x, lambda dtype, *shape: torch.empty(shape, dtype=dtype), 14336, 4096)
        compiled(fn, {"interpreter": True})(x)
    (decision,) = report()
    assert decision.fused == is_taken and (is_taken or "dequantising would lose" in decision.reason)


def test_a_float_is_fixed_at_its_own_value():
    fixed = []

    def backend(graph, inputs):
        numbers = map(private.python_float, graph.graph.find_nodes(op="placeholder"))
        for number in (each for each in numbers if each is not None):
            private.fix(number)
            fixed.append(private.settled(number))
        return graph.forward

    torch.compiler.reset()
    scaled = torch.compile(lambda x, factor: x * factor, backend=backend)
    assert [scaled(torch.ones(()), each).item() for each in (2.5, 1.5, 0.25)] == [2.5, 1.5, 0.25]
    assert fixed == [1.5, 0.25]

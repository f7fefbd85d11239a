"""What the PyTorch tests share. The same checks run on a GPU, and on the CPU in the interpreter."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from fgc.frontends.torch import flex_gemm, report
from functorch.compile import make_boxed_func

VOCABULARY = 256
WHOLE_CONFIG = {
    "tile_m": 128,
    "tile_n": 192,
    "tile_k": None,
    "num_warps": None,
    "pingpong": True,
    "is_dynamic_persistent": True,
    "cluster_m": 2,
    "cluster_n": 1,
    "cluster_k": 1,
    "split_k": 1,
    "swap_ab": False,
    "max_swizzle_size": 8,
    "device_capacity": 9,
    "use_tma_gather": False,
}
"""Every field that a `config` has in PyTorch's own `flex_gemm`."""


def run_as_it_is(graph, inputs, **options):
    """For `private.generate`, as Inductor is slow to build for the CPU."""
    return make_boxed_func(graph.forward)


def normal(*shape, device="cpu", scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def error(got, wanted):
    """The root-mean-square error, relative to the reference."""
    got, wanted = got.detach().double(), wanted.detach().double()
    return ((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()


def assert_close(got, wanted, tolerance=2**-7):
    """Every element, within a share of itself and of the typical one."""
    wanted = wanted.detach().float()
    typical = wanted.square().mean().sqrt().item()
    torch.testing.assert_close(got.detach().float(), wanted, rtol=tolerance, atol=tolerance * typical)


def model(name, layers=1, width=64, tokens=128):
    """An unmodified `transformers` model in float32, and a batch that it can learn."""
    torch.manual_seed(0)
    heads = max(width // 64, 2)
    words = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    common = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    if name == "vit":
        config = transformers.ViTConfig(
            **common, intermediate_size=4 * width, image_size=32, patch_size=8, num_labels=16
        )
        config.problem_type = "single_label_classification"

        labels = torch.arange(tokens // 16) % 16
        pixels = (torch.randn(len(labels), 3, 32, 32) + torch.randn(16, 3, 32, 32)[labels]).bfloat16()
        return transformers.ViTForImageClassification(config), {"pixel_values": pixels, "labels": labels}
    ids = (torch.randint(VOCABULARY, (4, 1)) + torch.arange(tokens // 4)) % VOCABULARY
    text = {"input_ids": ids, "labels": ids}
    if name == "llama":
        config = transformers.LlamaConfig(
            **common, **words, intermediate_size=3 * width, num_key_value_heads=heads // 2
        )
        return transformers.LlamaForCausalLM(config), text
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**common, **words, **no_dropout, n_positions=2048)
    )
    gpt2.loss_type = "ForCausalLM"
    return gpt2, text


def gated(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gated_weights(device, hidden, inner, dtype=torch.bfloat16):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return [
        normal(*each, device=device, scale=each[1] ** -0.5, dtype=dtype).requires_grad_() for each in shapes
    ]


def check_gated(call, shape, matrices):
    device = matrices[0].device
    x = normal(*shape, device=device, dtype=matrices[0].dtype).requires_grad_()
    given, args = normal(*shape, device=device), [x, *matrices]
    exact = [each.detach().float().requires_grad_() for each in args]
    got, wanted = call(*args), gated(*exact)
    assert_close(got, wanted, 2**-5)
    gradients = torch.autograd.grad(got, args, given), torch.autograd.grad(wanted, exact, given.float())
    for own, reference in zip(*gradients, strict=True):
        assert_close(own, reference, 2**-4)
        assert error(own, reference) < 2**-7


def fused(graph):
    return [each for each in report() if each.fused and each.graph == graph]


def _logits_and_gradients(module, call, batch):
    module.zero_grad()
    result = call(**batch)
    result.loss.backward()
    return {"logits": result.logits, **{name: each.grad for name, each in module.named_parameters()}}


def _losses(module, call, batch, steps):
    optimizer, losses = torch.optim.AdamW(module.parameters(), lr=0.1 / module.config.hidden_size), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = call(**batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_model(name, device, options, steps, **size):
    """Results and gradients are as near float32's as eager's are, and the loss follows eager's."""
    exact, given = model(name, **size)
    eager = exact.to(device, torch.bfloat16)
    exact, ours = copy.deepcopy(eager).float(), copy.deepcopy(eager)
    compiled = torch.compile(ours, backend="fgc", options=options)
    batch = {key: each.to(device) for key, each in given.items()}
    widened = {key: each.float() if each.is_floating_point() else each for key, each in batch.items()}
    wanted = _logits_and_gradients(exact, exact, widened)
    theirs, got = _logits_and_gradients(eager, eager, batch), _logits_and_gradients(ours, compiled, batch)
    assert fused("forward") and fused("backward"), report()

    largest = max(each.norm() for each in wanted.values())
    errors = {
        key: (error(got[key], wanted[key]), error(theirs[key], wanted[key]))
        for key in wanted
        if wanted[key].norm() > 1e-6 * largest  # the gradient of a key's bias is zero but for rounding
    }
    assert all(own <= 1.5 * other + 2**-9 for own, other in errors.values()), errors
    own, other = (sum(each) for each in zip(*errors.values(), strict=True))
    assert own <= 1.1 * other, errors

    followed, reference = _losses(ours, compiled, batch, steps), _losses(eager, eager, batch, steps)
    assert reference[-1] < 0.95 * reference[0]
    torch.testing.assert_close(followed, reference, rtol=0.02, atol=0.02 * reference[0])


def _swiglu(acc):
    gate, up = acc.chunk(2, -1)
    return F.silu(gate) * up


def _group_norm(acc):
    heads = acc.float().view(acc.shape[0], -1, 32)
    scale = heads.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    return (heads * scale).view_as(acc).to(acc.dtype), scale.squeeze(-1)


def flex_cases(device, m=48, n=64, k=32):
    """By name: the product, its arguments, its keywords, the captured tensors, and the epilogue."""
    torch.manual_seed(0)

    def new(*shape, **options):
        return normal(*shape, device=device, **options)

    a, w, bias, scale = new(m, k), new(n, k, scale=k**-0.5), new(n), new(m, 1, dtype=torch.float32)
    batch = new(3, m, k), new(3, k, n, scale=k**-0.5)
    target, ends = torch.randint(n, (m,), device=device), torch.tensor([16, 16, m], device=device).int()
    slots = torch.arange(m, device=device).flip(0) + 3
    return {
        "captures": (torch.mm, (a, w.T), {}, (bias, scale), lambda acc, b, s: F.gelu(acc + b) * s),
        "tuple": (torch.addmm, (bias, a, w.T), {"alpha": 0.5, "beta": 2}, (), lambda acc: (acc.tanh(), acc)),
        "swiglu": (torch.mm, (a, w.T), {}, (), _swiglu),
        "groups": (torch.mm, (a, w.T), {}, (), _group_norm),
        "bmm": (torch.bmm, batch, {}, (new(3, 1, n),), lambda acc, gain: acc.sigmoid() * gain),
        "baddbmm": (torch.baddbmm, (new(3, m, n), *batch), {"beta": 0.5}, (), torch.sin),
        "loss": (torch.mm, (a, w.T), {}, (target,), lambda acc, t: F.cross_entropy(acc.float(), t)),
        "moved": (torch.mm, (a, w.T), {}, (), lambda acc: F.pad(acc.tanh().flip(1), (3, 5, 1, 0), value=2)),
        "scatter": (
            torch.mm,
            (a, w.T),
            {},
            (new(m + 9, n), slots),
            lambda acc, d, i: d.index_copy(0, i, acc),
        ),
        "scatter-add": (
            torch.mm,
            (a, w.T),
            {},
            (new(n, n), target),
            # The rows are added as bf16, so the f32 reference rounds them too.
            lambda acc, d, i: d.index_add(0, i, acc.bfloat16().to(d.dtype)),
        ),
        "grouped": (F.grouped_mm, (a, new(3, n, k, scale=k**-0.5).mT), {"offs": ends}, (), _swiglu),
    }


def _grouped_mm(a, b, offs):
    ends = offs.tolist()
    return torch.cat(
        [a[start:end] @ b[i] for i, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
    )


def check_flex(case, options, wrap=lambda fn: fn):
    """Results and gradients are those of the plain call in float32."""
    op, args, keywords, captured, epilogue = case

    def ours(args, captured):
        return flex_gemm(
            op, args, lambda acc: epilogue(acc, *captured), gemm_kwargs=keywords, kernel_options=options
        )

    def plain(args, captured):
        return epilogue((_grouped_mm if op is F.grouped_mm else op)(*args, **keywords), *captured)

    def run(fn, convert):
        groups = [
            [convert(each).detach().requires_grad_() if each.is_floating_point() else each for each in group]
            for group in (args, captured)
        ]
        results = fn(tuple(groups[0]), tuple(groups[1]))
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        given = [normal(*each.shape, device=each.device).to(each.dtype) for each in results]
        leaves = [each for group in groups for each in group if each.requires_grad]
        return results, torch.autograd.grad(results, leaves, given)

    (results, gradients), (wanted, wanted_gradients) = (
        run(wrap(ours), lambda x: x),
        run(plain, torch.Tensor.float),
    )
    expected = plain(args, captured)
    for got, reference, like in zip(
        results, wanted, expected if len(results) > 1 else [expected], strict=True
    ):
        assert (got.dtype, got.shape) == (like.dtype, like.shape)
        assert_close(got, reference)
    for got, reference in zip(gradients, wanted_gradients, strict=True):
        assert_close(got, reference, 2**-4)
        assert error(got, reference) < 2**-6


def check_left_over_gradients(device, options, cuts_k, epilogue, wrap=lambda fn: fn):
    """What is in no group, or belongs to an empty one, has a zero gradient, whatever memory held before."""
    ends, spans = torch.tensor([16, 16, 40], device=device).int(), [slice(16), slice(0), slice(16, 40)]
    shapes = ((32, 64), (64, 48), (48,)) if cuts_k else ((64, 32), (3, 32, 48), (48,))
    leaves = [normal(*each, device=device, scale=0.4).requires_grad_() for each in shapes]
    a, b, gain = exact = [each.detach().float().requires_grad_() for each in leaves]

    def ours(a, b, gain):
        return flex_gemm(
            F.grouped_mm,
            (a, b),
            lambda acc: epilogue(acc + gain),
            gemm_kwargs={"offs": ends},
            kernel_options=options,
        )

    if cuts_k:
        product = torch.stack([a[:, each] @ b[each] for each in spans])
    else:
        product = F.pad(torch.cat([a[each] @ b[i] for i, each in enumerate(spans)]), (0, 0, 0, 24))
    wanted = torch.autograd.grad(epilogue(product + gain).sum(), exact)
    with _nan_where_unwritten():
        got = torch.autograd.grad(wrap(ours)(*leaves).sum(), leaves)
    for own, reference in zip(got, wanted, strict=True):
        assert_close(own, reference, 2**-4)
        assert not own[reference == 0].any()


@contextlib.contextmanager
def _nan_where_unwritten():
    """In this mode `torch.empty` fills with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def scaled_cases(device, m=128, n=256, k=512):
    """By name: the product, its arguments, its keywords, and its result in float32."""
    torch.manual_seed(0)
    a, w, experts = (normal(*s, device=device).to(torch.float8_e4m3fn) for s in ((m, k), (n, k), (2, n, k)))
    bias, ends = normal(n, device=device), torch.tensor([48, m], device=device).int()
    kinds, out = F.ScalingType, {"out_dtype": torch.bfloat16}

    def scales(*shape):
        return torch.rand(shape, device=device) + 0.5

    def product(scale_a, scale_b, b=w.T):
        a_full, b_full = (
            x.float()
            * s.repeat_interleave(x.shape[0] // s.shape[0], 0).repeat_interleave(x.shape[1] // s.shape[1], 1)
            for x, s in ((a, scale_a), (b, scale_b))
        )
        return (a_full.double() @ b_full.double()).float()

    one, other, rows, columns = scales(1, 1), scales(1, 1), scales(m, 1), scales(1, n)
    strips, squares, column_strips = scales(k // 128, m).T, scales(n // 128, k // 128).T, scales(k // 128, n)
    by_expert, is_left_over = scales(2, n), torch.arange(m, device=device) >= m - 16
    grouped = torch.cat(
        [
            product(rows, by_expert[i : i + 1], experts[i].T)[part]
            for i, part in enumerate((slice(48), slice(48, m)))
        ]
    )

    def second(scale_a, recipe_a, scale_b, recipe_b):
        keywords = {
            "scale_a": scale_a,
            "scale_recipe_a": recipe_a,
            "scale_b": scale_b,
            "scale_recipe_b": recipe_b,
        }
        return F.scaled_mm, (a, w.T), keywords

    return {
        "tensor": (torch._scaled_mm, (a, w.T, one, other), out, product(one, other)),
        "rows": (torch._scaled_mm, (a, w.T, rows, columns, bias), out, product(rows, columns) + bias),
        "blocks": (torch._scaled_mm, (a, w.T, strips, squares), out, product(strips, squares)),
        "recipe grouped": (
            F.scaled_grouped_mm,
            (a, experts.mT, rows[:, 0], kinds.RowWise, by_expert, kinds.RowWise),
            {"offs": ends},
            grouped,
        ),
        "scales together": (
            F.scaled_mm,
            (a, w.T, rows, columns),
            {"scale_recipe_a": kinds.RowWise, "scale_recipe_b": kinds.RowWise},
            product(rows, columns),
        ),
        "grouped scales together": (
            F.scaled_grouped_mm,
            (a, experts.mT, rows[:, 0].masked_fill(is_left_over, torch.nan), by_expert),
            {
                "scale_recipe_a": kinds.RowWise,
                "scale_recipe_b": kinds.RowWise,
                "offs": ends.clamp(max=m - 16),
            },
            grouped.masked_fill(is_left_over[:, None], 0),
        ),
        "recipe rows": (*second(rows, kinds.RowWise, columns, kinds.RowWise), product(rows, columns)),
        "recipe blocks": (
            *second(strips, kinds.BlockWise1x128, squares, kinds.BlockWise128x128),
            product(strips, squares),
        ),
        "recipe strips": (
            *second(strips, kinds.BlockWise1x128, column_strips.T, kinds.BlockWise1x128),
            product(strips, column_strips),
        ),
        "grouped": (
            torch._scaled_grouped_mm,
            (a, experts.mT, rows[:, 0], by_expert),
            {"offs": ends, **out},
            grouped,
        ),
    }


def _microscaled(form, lines, k, device):
    """An operand's lines, their scales in the blocked form as a matrix, and their values."""
    depth = 16 if form == "nvfp4" else 32
    if form == "mxfp8":
        stored = normal(lines, k, device=device).to(torch.float8_e4m3fn)
        values = stored.float()
    else:
        codes = torch.randint(16, (lines, k), device=device)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
        values = magnitudes[codes % 8] * (1 - codes // 8 * 2)
        stored = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.float4_e2m1fn_x2)
    kind = torch.float8_e4m3fn if form == "nvfp4" else torch.float8_e8m0fnu
    scales = (torch.rand(lines, k // depth, device=device) * 4 + 0.25).to(kind)
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -lines % 128))
    blocked = padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).reshape(padded.shape)
    return stored, blocked.view(kind), values * scales.float().repeat_interleave(depth, 1)


_MISCOUNTS = pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch miscounts MXFP4's scales")
MICROSCALED = ("mxfp8", pytest.param("mxfp4", marks=_MISCOUNTS), "nvfp4", "recipe mxfp8", "recipe nvfp4")


def microscaled_case(name, device, m=144, n=272, k=160, shaped=torch.flatten):
    """As one of `scaled_cases`. `shaped` gives the scales their shape."""
    form = name.split()[-1]
    (a, scale_a, left), (w, scale_w, right) = (_microscaled(form, each, k, device) for each in (m, n))
    scale_a, scale_w = shaped(scale_a), shaped(scale_w)
    product, kinds = (left.double() @ right.double().T).float(), F.ScalingType
    if name == form:
        return torch._scaled_mm, (a, w.T, scale_a, scale_w), {"out_dtype": torch.bfloat16}, product
    swizzles = dict.fromkeys(("swizzle_a", "swizzle_b"), F.SwizzleType.SWIZZLE_32_4_4)
    if form == "mxfp8":
        recipe = kinds.BlockWise1x32
        return F.scaled_mm, (a, w.T, scale_a, recipe, scale_w, recipe), swizzles, product
    recipe, (one, other) = [kinds.BlockWise1x16, kinds.TensorWise], torch.rand(2, 1, device=device) + 0.5
    keywords = {name: [each, F.SwizzleType.NO_SWIZZLE] for name, each in swizzles.items()}
    keywords |= {"scale_recipe_a": recipe, "scale_recipe_b": recipe}
    return F.scaled_mm, (a, w.T, [scale_a, one], [scale_w, other]), keywords, product * one * other


def check_scaled(case, options):
    op, args, keywords, product = case
    got = flex_gemm(op, args, torch.relu, gemm_kwargs=keywords, kernel_options=options)
    assert got.dtype == torch.bfloat16
    assert_close(got, product.relu())

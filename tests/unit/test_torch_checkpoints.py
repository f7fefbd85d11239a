"""The functions for quantised checkpoints, against their formats written out element by element."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from emulator import Emulated  # noqa: E402
from fgc.compiler import interpret, print_ir  # noqa: E402
from fgc.compiler.check import check  # noqa: E402
from fgc.compiler.driver.lowering import lower  # noqa: E402
from fgc.frontends.torch import checkpoints, to_epi  # noqa: E402
from fgc.frontends.torch.ops import to_numpy  # noqa: E402
from fused_ends import fused  # noqa: E402

N, K, GROUP = 48, 128, 32


def packed(fields, bits, axis, order=None):
    """The word's field `order[i]` has the ith of its elements."""
    count = 32 // bits
    runs = fields.movedim(axis, -1).unflatten(-1, (-1, count))
    words = sum(runs[..., i] << bits * place for i, place in enumerate(order or range(count)))
    return words.int().movedim(-1, axis).contiguous()


def quantised(bits, group, dtype):
    """Codes, zeros and scales along (N, K), and the weight that they mean."""
    torch.manual_seed(0)
    groups = 1 if group == -1 else K // group
    codes, zeros = (torch.randint(2**bits, (N, each)) for each in (K, groups))
    scales, of_k = torch.randn(N, groups).to(dtype), torch.arange(K) * groups // K
    return codes, zeros, scales, lambda z=zeros, g=of_k: ((codes - z[:, g]) * scales[:, g].float()).to(dtype)


def gptq(bits=4, group=GROUP, version=1, reordered=False):
    codes, zeros, scales, weight = quantised(bits, group, torch.float16)
    tensors = [
        packed(codes.T, bits, 0),
        packed((zeros.T + version - 2) % 2**bits, bits, 1),
        scales.T.contiguous(),
    ]
    g_idx = (torch.randperm(K) // GROUP).int()
    options = {"group_size": group, "bits": bits, "version": version}
    return (
        checkpoints.gptq,
        tensors + [g_idx] * reordered,
        options,
        weight(g=g_idx) if reordered else weight(),
    )


def awq():
    codes, zeros, scales, weight = quantised(4, GROUP, torch.float16)
    words = [packed(each.T, 4, 1, order=(0, 4, 1, 5, 2, 6, 3, 7)) for each in (codes, zeros)]
    return checkpoints.awq, [*words, scales.T.contiguous()], {"group_size": GROUP}, weight()


def compressed(bits=4, group=GROUP, symmetric=True, reordered=False):
    codes, zeros, scales, weight = quantised(bits, group, torch.bfloat16)
    tensors = [packed(codes, bits, 1), scales, *[packed(zeros, bits, 0)] * (not symmetric)]
    wanted = weight(torch.full_like(zeros, 2 ** (bits - 1))) if symmetric else weight()
    if reordered:
        tensors.append((torch.randperm(K) // GROUP).int())
        wanted = weight(g=tensors[-1])
    return checkpoints.compressed_tensors, tensors, {"group_size": group, "bits": bits}, wanted


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (1, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (1, N, K // 32), dtype=torch.uint8)
    return checkpoints.mxfp4, [blocks[0], scales[0]], {}, convert_moe_packed_tensors(blocks, scales)[0].T


FORMATS = {
    "GPTQ": gptq,
    "GPTQ, version 2, 8 bits, one group": lambda: gptq(8, -1, 2),
    "GPTQ, 2 bits": lambda: gptq(2),
    "GPTQ, reordered": lambda: gptq(reordered=True),
    "AWQ": awq,
    "compressed-tensors": compressed,
    "compressed-tensors, zeros": lambda: compressed(symmetric=False),
    "compressed-tensors, reordered": lambda: compressed(symmetric=False, reordered=True),
    "compressed-tensors, 8 bits by channel": lambda: compressed(8, -1),
    "MXFP4": mxfp4,
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_weight_is_exact_eagerly_and_in_one_kernel(name):
    function, tensors, options, weight = FORMATS[name]()
    assert torch.equal(function(*tensors, **options), weight)

    identity = torch.eye(K, dtype=weight.dtype)
    module = to_epi(
        lambda x, *each: torch.nn.functional.linear(x, function(*each, **options)), identity, *tensors
    )
    lowered, args = lower(kernel := fused(print_ir(module))), [to_numpy(x) for x in (identity, *tensors)]
    assert len(lowered.plan.launches) == 1 or "reordered" in name
    np.testing.assert_array_equal(interpret(lowered.module, *args), to_numpy(weight.T))
    if name in ("AWQ", "MXFP4"):
        (result,) = Emulated(kernel, schedule={"tile_m": 128, "stages": 2}).checked(args, module)
        np.testing.assert_array_equal(result, to_numpy(weight.T))


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def whole(y, columns):
    torch._check(y.shape[1] % columns == 0)
    return y


def first_columns(tensors, count):
    """Of a format that has N last."""
    return [each[:, : each.shape[1] * count // N].contiguous() for each in tensors]


@pytest.mark.parametrize(
    ("make", "columns", "epilogue", "launches"),
    [
        (gptq, 48, lambda y: swiglu(whole(y, 16)), 1),
        (awq, 40, swiglu, 2),
        (awq, 48, swiglu, 2),
        (awq, 48, lambda y: whole(y, 24).split(y.shape[1] // 3, 1), 1),
    ],
)
def test_parts_share_a_launch_where_they_are_known_to_have_whole_words(make, columns, epilogue, launches):
    function, tensors, options, _ = make()
    args = torch.randn(3, K).half() / 16, *first_columns(tensors, columns)
    module = to_epi(lambda x, *each: epilogue(F.linear(x, function(*each, **options))), *args)
    lowered, arrays = lower(module), [to_numpy(x) for x in args]
    assert len(lowered.plan.launches) == launches
    check(module, arrays, interpret(lowered.module, *arrays))


def test_a_gated_kernel_takes_other_sizes_unless_they_cut_a_word():
    function, tensors, options, _ = awq()
    x = torch.randn(3, K).half() / 16
    module = to_epi(lambda x, *each: swiglu(whole(F.linear(x, function(*each, **options)), 16)), x, *tensors)
    kernel = Emulated(module, schedule={"tile_m": 16, "tile_n": 128, "split_k": 1, "stream_k": False})
    assert len(kernel.sources) == 1
    halves = x[:, : K // 2], *(each[: len(each) // 2] for each in first_columns(tensors, 32))
    kernel.checked([to_numpy(each.contiguous()) for each in halves])
    with pytest.raises(ValueError, match="multiple of 2"):
        kernel.checked([to_numpy(each) for each in (x, *first_columns(tensors, 40))])


def test_a_split_adds_no_condition_that_saves_no_prologue_a_launch():
    def layer(x, w, gains):
        return swiglu(whole((F.linear(x, w).unflatten(1, (gains.shape[0], 8)) * gains).flatten(1), 16))

    module = to_epi(layer, *(torch.ones(shape).half() for shape in ((3, K), (N, K), (N // 8, 1))))
    assert "exact" not in print_ir(module)


@pytest.mark.parametrize("casts", [[torch.float16], [torch.float32, torch.float16, torch.bfloat16]])
def test_a_weight_that_is_cast_keeps_its_prologue_and_each_rounding(casts):
    _, (blocks, scales), _, _ = mxfp4()

    def weight(*tensors):
        return functools.reduce(torch.Tensor.to, casts, checkpoints.mxfp4(*tensors))

    args = torch.eye(K, dtype=casts[-1]), blocks, scales - 10  # down to f16's subnormals
    lowered = lower(to_epi(lambda x, *each: F.linear(x, weight(*each)), *args))
    assert len(lowered.plan.launches) == 1
    result = interpret(lowered.module, *map(to_numpy, args))
    np.testing.assert_array_equal(result, to_numpy(weight(*args[1:]).T))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (gptq, {"group_size": 48}, "a divisor of K = 128, got 48"),
        (gptq, {"group_size": 64}, r"scales needs the shape \(2, 48\), got \(4, 48\)"),
        (gptq, {"bits": 3}, "bits needs 2, 4 or 8"),
        (gptq, {"bits": 8}, "scales needs the shape"),
        (gptq, {"version": "gptq_v2"}, "version needs 1 or 2"),
        (compressed, {"group_size": 0}, "group_size needs -1"),
    ],
)
def test_options_that_do_not_suit_the_tensors_are_errors(make, options, message):
    function, tensors, right, _ = make()
    refused(lambda *each: function(*each, **right | options), tensors, message)


@pytest.mark.parametrize(
    ("make", "changed", "message"),
    [
        (awq, lambda w, z, s: (w.expand(2, -1, -1), z, s), r"two axes, got the shape \(2, 128, 6\)"),
        (gptq, lambda w, z, s: (w[:, :44], z[:, :5], s[:, :44]), "must divide N = 44"),
        (compressed, lambda w, s: (w[:44], s[:44], w[:5, :4]), "must divide N = 44"),
    ],
)
def test_tensors_of_the_wrong_shape_are_errors(make, changed, message):
    function, tensors, options, _ = make()
    refused(lambda *each: function(*each, **options), changed(*tensors), message)


def refused(function, tensors, message):
    """Eagerly, and where the sizes are symbolic."""
    for call in (function, functools.partial(to_epi, function)):
        with pytest.raises(ValueError, match=message):
            call(*tensors)


@pytest.mark.parametrize("group", [GROUP, -1])
def test_a_g_idx_that_was_never_set_leaves_the_groups_in_order(group):
    function, tensors, options, weight = compressed(group=group, symmetric=False)
    assert torch.equal(function(*tensors, torch.full((K,), -1, dtype=torch.int32), **options), weight)


def test_one_format_s_tensors_are_not_taken_for_another_s():
    for function, make in ((checkpoints.awq, gptq), (checkpoints.gptq, awq)):
        with pytest.raises(ValueError, match="needs"):
            function(*make()[1], group_size=GROUP)
    with pytest.raises(TypeError, match=r"weight_packed needs torch\.int32, got torch\.uint8"):
        checkpoints.compressed_tensors(*mxfp4()[1], group_size=GROUP)

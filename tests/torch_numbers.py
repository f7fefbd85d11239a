"""Epilogues whose results hang on a narrow type's range or on a function's tail, and their checks."""

import torch
import torch.nn.functional as F
from fgc.frontends.torch import flex_gemm


def _largest(h):
    return torch.finfo(h.dtype).max


def _t5(h):
    limit = torch.where(torch.isinf(h).any(), _largest(h) - 1000, _largest(h))
    return torch.clamp(h, min=-limit, max=limit)


GUARDS = {
    "nan_to_num": torch.nan_to_num,
    "nan_to_num later": lambda h: (h * 0.25).nan_to_num(posinf=1, neginf=-1),
    "isinf": torch.isinf,
    "any isinf": lambda h: h.isinf().any(1),
    "isfinite": torch.isfinite,
    "signs": lambda h: h.isposinf().int() - h.isneginf().int(),
    "equal to inf": lambda h: h == torch.inf,
    "below inf": lambda h: h.abs() < torch.inf,
    "at the largest": lambda h: h.abs() >= _largest(h),
    "beyond the largest": lambda h: h.float().abs() > _largest(h),
    "clamp": lambda h: (h * 0.5).clamp(-_largest(h), _largest(h)),
    "hardtanh": lambda h: F.hardtanh(h / 2, -_largest(h), _largest(h)),
    "maximum": lambda h: torch.maximum(h / 2, torch.tensor(-_largest(h), dtype=h.dtype, device=h.device)),
    "t5": _t5,
    "maximum of a row": lambda h: h.abs().amax(1).isinf(),
    "sum": lambda h: (h / 2).abs().view(len(h), -1, 2).sum(-1).isinf(),
    "doubled": lambda h: (h * 2 * 0.25).isinf(),
    "difference": lambda h: (h - h).isnan(),
    "unequal to itself": lambda h: (zero := h * 0) != zero,
    "not zero": lambda h: (h - h).any(1),
    "unscaled": lambda h: ~(h.float() * 2**-16).isfinite().all(1),
    "activation": lambda h: F.silu(h).isfinite(),
    "replaced": lambda h: torch.where(h.isfinite(), h / 4, 0),
}


def overflowing(dtype, device="cpu", m=16, n=32):
    """Operands with an exact f32 product, which is small, near the type's largest value or beyond it."""
    largest, step = torch.finfo(dtype).max, torch.finfo(dtype).eps * 2 ** (15 if dtype == torch.half else 127)
    rows = [(1, 0), (largest, -step / 4), (largest, step / 4), (largest, step / 2), (largest, step * 0.75)]
    rows += [(largest / 2, step / 4), (largest / 2, 0), (largest, largest * (dtype == torch.half))]
    x, w = torch.zeros(m, 16, dtype=dtype), torch.zeros(16, n, dtype=dtype)
    x[:, :2] = torch.tensor(rows).repeat(m // len(rows), 1)
    w[:2] = torch.tensor([1, 1, -1, 0.25]).repeat(n // 4)
    return x.to(device), w.to(device)


def through_flex_gemm(epilogue, options):
    return lambda x, w: flex_gemm(torch.mm, (x, w), epilogue, kernel_options=options)


def through_backend(epilogue, options):
    return torch.compile(
        lambda x, w: epilogue(x @ w), backend="fgc", options=options | {"any_size": True}, fullgraph=True
    )


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


TAILS = {
    "sigmoid": torch.sigmoid,
    "log of sigmoid": lambda x: torch.log(torch.sigmoid(-x.abs())),
    "logsigmoid": F.logsigmoid,
    "softplus": F.softplus,
    "silu": F.silu,
    "mish": F.mish,
    "elu": F.elu,
    "celu": F.celu,
    "expm1": torch.expm1,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "erfc": torch.erfc,
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
}


def exact(name, x):
    """In float64, by formulas that do not cancel."""
    if name == "gelu":
        return x * torch.erfc(-x * 0.5**0.5) / 2
    if name == "tanh gelu":
        return x * torch.sigmoid(2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    return TAILS[name](x)


def check_tails(compiled, device, names=tuple(TAILS), m=16):
    """`compiled(epilogue)` is within bf16's rounding of every result, however small that is."""
    magnitudes = torch.cat([2.0 ** -torch.arange(1, 64, 2), torch.linspace(1, 80, 80), torch.arange(16) / 2])
    values = torch.cat([magnitudes, -magnitudes]).bfloat16()
    x, w = torch.zeros(m, 16, dtype=torch.bfloat16), torch.zeros(16, len(values), dtype=torch.bfloat16)
    x[:, 0], w[0] = 1, values
    results = compiled(lambda h: tuple(TAILS[name](h) for name in names))(x.to(device), w.to(device))
    for name, got in zip(names, results, strict=True):
        wanted = exact(name, values.double()).expand(m, -1)
        torch.testing.assert_close(
            got.cpu().double(),
            wanted,
            rtol=2**-8 + 2**-12,
            atol=2**-126,
            msg=lambda text: f"{name}: {text}",  # noqa: B023
        )

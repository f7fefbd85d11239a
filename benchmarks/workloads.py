"""The rows of the suite, and each example's arguments and meaning in PyTorch."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
HEAD, EXPERTS = 128, 64
EXAMPLES = Path(__file__).parents[1] / "examples"
Results = Sequence[Tensor]
Call = Callable[[], Results]


@dataclass(frozen=True)
class Workload:
    """`epilogue` takes the GEMM's result and the arguments after the two operands, in one wide type."""

    epilogue: Callable[..., Results]
    results: tuple[torch.dtype, ...] = (BF16,)
    extras: Callable[[int, int], list[tuple[tuple[int, ...], torch.dtype]]] = lambda m, n: []
    majors: str = "KK"  # the contiguous axis of each operand
    in_place: bool = False  # the result is written over the last argument
    tolerance: float = 2**-5  # wide enough for a peer that rounds the accumulator to bf16
    element: torch.dtype = BF16  # of the operands
    transposed: frozenset[int] = frozenset()  # the arguments that are transposed views

    def operands(self, args: Results) -> tuple[Tensor, Tensor]:
        """As [M, K] and [K, N]."""
        a, b = args[:2]
        return (a if self.majors[0] == "K" else a.T), (b.mT if self.majors[1] == "K" else b)

    def arguments(self, m: int, n: int, k: int, normal: Callable[..., Tensor]) -> list[Tensor]:
        """Normal values, with the second operand scaled by K^-0.5."""
        a, b = (
            normal((m, k) if self.majors[0] == "K" else (k, m)),
            normal((n, k) if self.majors[1] == "K" else (k, n)),
        )
        extras = (normal(shape).to(dtype) for shape, dtype in self.extras(m, n))
        return [a.to(self.element), (b * k**-0.5).to(self.element), *extras]

    def bare(self, *args: Tensor) -> Tensor:
        """The GEMM as PyTorch runs it."""
        return torch.mm(*self.operands(args))

    def reference(self, args: Results) -> Results:
        a, b = self.operands(args)
        return self.epilogue(a.double() @ b.double(), *(arg.double() for arg in args[2:]))

    def finish(self, matrix: Tensor, *args: Tensor) -> Results:
        values = self.epilogue(matrix.float(), *(arg.float() for arg in args[2:]))
        return [value.to(dtype) for value, dtype in zip(values, self.results, strict=True)]

    def eager(self, *args: Tensor) -> Results:
        return self.finish(self.bare(*args), *args)

    def fault(self, results: Results, reference: Results) -> str | None:
        """What is wrong with `results`, if anything."""
        for index, (result, wanted, dtype) in enumerate(zip(results, reference, self.results, strict=True)):
            if (result.dtype, result.shape) != (dtype, wanted.shape):
                return f"result {index} is {result.dtype} {list(result.shape)}"
            tolerance = 2**-3 if dtype == FP8 else self.tolerance
            bound = tolerance * wanted.abs() + 2**-5 * wanted.std()
            if wrong := int((~((result.double() - wanted).abs() <= bound)).sum()):
                return f"{wrong} of {wanted.numel()} elements of result {index} are wrong"
        return None


class BlockScaled(Workload):
    """The scales of 1 x 128 blocks of A and 128 x 128 blocks of B are column-major, as cuBLAS wants them."""

    def arguments(self, m: int, n: int, k: int, normal: Callable[..., Tensor]) -> list[Tensor]:
        scales = normal((k // 128, m)), normal((n // 128, k // 128))
        return [*super().arguments(m, n, k, normal), *((each / 4).exp().T for each in scales)]

    def reference(self, args: Results) -> Results:
        (a, b), (of_a, of_b) = self.operands(args), (each.repeat_interleave(128, 1) for each in args[2:])
        return [(a.double() * of_a) @ (b.double() * of_b.repeat_interleave(128, 0))]


class Experts(Workload):
    """The groups' sizes are in proportion to exp(normal(0, 0.5))."""

    def arguments(self, m: int, n: int, k: int, normal: Callable[..., Tensor]) -> list[Tensor]:
        shares = (normal((EXPERTS,)) / 2).exp().cumsum(0)
        ends = (shares / shares[-1] * m).round().int()
        return [normal((m, k)).to(BF16), (normal((EXPERTS, n, k)) * k**-0.5).to(BF16), ends]

    def bare(self, *args: Tensor) -> Tensor:
        return torch._grouped_mm(*self.operands(args), offs=args[2])

    def reference(self, args: Results) -> Results:
        a, b = self.operands(args)
        groups = a.tensor_split(args[2][:-1].tolist())
        return self.epilogue(
            torch.cat([rows.double() @ w.double() for rows, w in zip(groups, b, strict=True)])
        )


class ScaledExperts(Experts):
    """Block-scaled fp8. Each group ends on a multiple of 128 rows, as DeepGEMM needs, or at M."""

    def arguments(self, m: int, n: int, k: int, normal: Callable[..., Tensor]) -> list[Tensor]:
        a, b, ends = super().arguments(m, n, k, normal)
        of_a, of_b = ((normal(each) / 4).exp() for each in ((k // 128, m), (EXPERTS, n // 128, k // 128)))
        return [a.to(FP8), b.to(FP8), ((ends + 127) // 128 * 128).clamp(max=m), of_a.T, of_b]

    def reference(self, args: Results) -> Results:
        a, b, ends, of_a, of_b = args
        a, of_b = a.double() * of_a.repeat_interleave(128, 1), of_b.repeat_interleave(128, 1)
        return super().reference([a, b.double() * of_b.repeat_interleave(128, 2), ends])


class ScaledWeightGradient(Workload):
    """Both operands have a scale for each 128 tokens of each row, and the scales run along the rows."""

    def arguments(self, m: int, n: int, k: int, normal: Callable[..., Tensor]) -> list[Tensor]:
        of_a, of_b = ((normal((k // 128, rows)) / 4).exp() for rows in (m, n))
        return [*super().arguments(m, n, k, normal), of_a.T, of_b, normal((m, n))]

    def reference(self, args: Results) -> Results:
        (a, b), (of_a, of_b, grad) = self.operands(args), args[2:]
        return [
            grad
            + (a.double() * of_a.repeat_interleave(128, 1)) @ (b.double() * of_b.repeat_interleave(128, 0))
        ]


def _swiglu(acc: Tensor, *_: Tensor) -> Results:
    gate, up = acc.chunk(2, dim=1)
    return [functional.silu(gate) * up]


def _swiglu_quant(acc: Tensor) -> Results:
    runs = _swiglu(acc)[0].unflatten(1, (-1, 128))
    scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return [(runs / scales).flatten(1), scales.squeeze(2)]


def _dswiglu(acc: Tensor, z: Tensor) -> Results:
    gate, up = z.unflatten(1, (-1, 2)).unbind(2)
    sigmoid = gate.sigmoid()
    act = gate * sigmoid
    return [torch.stack([acc * up * (sigmoid + act * (1 - sigmoid)), acc * act], dim=2).flatten(1), act * up]


def _dgelu_dbias(acc: Tensor, z: Tensor) -> Results:
    dz = torch.ops.aten.gelu_backward(acc, z, approximate="tanh")
    return [dz, functional.gelu(z, approximate="tanh"), dz.sum(0)]


def _inverse_rms(values: Tensor) -> Tensor:
    return (values.square().mean(-1) + 1e-6).rsqrt()


def _residual_rms(acc: Tensor, r: Tensor, g: Tensor) -> Results:
    h = acc + r
    return [h, h * g, _inverse_rms(h)]


def _head_rmsnorm(acc: Tensor, g: Tensor) -> Results:
    heads = acc.unflatten(1, (-1, HEAD))
    return [(heads * _inverse_rms(heads)[..., None] * g).flatten(1)]


def _rope(acc: Tensor, cos: Tensor, sin: Tensor) -> Results:
    a, b = acc.unflatten(1, (-1, HEAD)).chunk(2, dim=2)
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).flatten(1)]


_ROWWISE = Workload(
    lambda acc, sa, sb, b: [acc * sa * sb + b],
    extras=lambda m, n: [((m, 1), F32), ((1, n), F32), ((n,), BF16)],
    element=FP8,
)
WORKLOADS = {
    "plain": Workload(lambda acc: [acc]),
    "bias_gelu": Workload(
        lambda acc, b: [functional.gelu(acc + b, approximate="tanh")], extras=lambda m, n: [((n,), BF16)]
    ),
    "residual": Workload(lambda acc, r: [acc + r], extras=lambda m, n: [((m, n), BF16)]),
    "wgrad": Workload(
        lambda acc, grad: [grad + acc], (F32,), lambda m, n: [((m, n), F32)], "MN", in_place=True
    ),
    "swiglu": Workload(_swiglu),
    "swiglu_quant": Workload(_swiglu_quant, (FP8, F32)),
    "dswiglu": Workload(_dswiglu, (BF16, BF16), lambda m, n: [((m, 2 * n), BF16)], "KN"),
    "dgelu_dbias": Workload(_dgelu_dbias, (BF16, BF16, F32), lambda m, n: [((m, n), BF16)], "KN"),
    "residual_rms": Workload(_residual_rms, (BF16, BF16, F32), lambda m, n: [((m, n), BF16), ((n,), BF16)]),
    "head_rmsnorm": Workload(_head_rmsnorm, extras=lambda m, n: [((HEAD,), F32)]),
    "rope": Workload(_rope, extras=lambda m, n: [((m, 1, HEAD // 2), F32)] * 2, tolerance=2**-4),
    "logsumexp": Workload(lambda acc: [acc.logsumexp(1)], (F32,), tolerance=2**-11),
    "fp8_rowwise": _ROWWISE,
    "fp8_fast": replace(_ROWWISE, tolerance=2**-3),
    "fp8_block": BlockScaled(lambda acc, *_: [acc], element=FP8, transposed=frozenset({2, 3})),
    "moe_swiglu": Experts(_swiglu),
    "moe_fp8": ScaledExperts(lambda acc, *_: [acc], element=FP8, transposed=frozenset({3})),
    "fp8_wgrad": ScaledWeightGradient(
        lambda acc, *rest: [rest[-1] + acc], (F32,), in_place=True, element=FP8, transposed=frozenset({2})
    ),
    "layernorm": Workload(
        lambda acc, g, b: [functional.layer_norm(acc, g.shape, g, b)], extras=lambda m, n: [((n,), BF16)] * 2
    ),
    "softmax": Workload(lambda acc: [acc.softmax(1)]),
}


@dataclass(frozen=True)
class Row:
    program: str
    m: int
    n: int
    k: int
    suffix: str = ""
    both_row_forms: bool = False

    @property
    def name(self) -> str:
        return self.program + self.suffix

    @property
    def path(self) -> Path:
        return EXAMPLES / f"{self.program}.mlir"

    @property
    def text(self) -> str:
        """The example, with any bound on N set to the row's N, as a model of that width would set it."""
        return re.sub(r"bounds = \{N = \d+\}", f"bounds = {{N = {self.n}}}", self.path.read_text())

    @property
    def sizes(self) -> dict[str, int]:
        groups = {"G": EXPERTS} if isinstance(self.workload, Experts) else {}
        return {"M": self.m, "N": self.n, "K": self.k, **groups}

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.program]

    def arguments(self, device: str) -> list[Tensor]:
        random = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=random, device=device)
        return self.workload.arguments(self.m, self.n, self.k, normal)


ROWS = {
    row.name: row
    for row in (
        Row("plain", 4096, 4096, 4096),
        Row("bias_gelu", 16384, 3072, 768),
        Row("wgrad", 14336, 4096, 8192),
        Row("swiglu", 8192, 28672, 4096),
        Row("swiglu", 16384, 6144, 1024, "-small"),
        Row("swiglu_quant", 8192, 12288, 2048),
        Row("dswiglu", 8192, 8192, 2048),
        Row("dgelu_dbias", 16384, 3072, 768),
        Row("residual_rms", 8192, 4096, 4096),
        Row("head_rmsnorm", 8192, 5120, 2560),
        Row("rope", 8192, 5120, 2560),
        Row("logsumexp", 4096, 128256, 2048),
        Row("fp8_rowwise", 8192, 6144, 4096),
        Row("fp8_fast", 8192, 6144, 4096),
        Row("fp8_block", 4096, 7168, 2048),
        Row("moe_swiglu", 32768, 1536, 2048),
        Row("swiglu", 16, 28672, 4096, "-decode"),
        Row("residual", 16, 4096, 14336, "-decode"),
        Row("fp8_block", 4096, 24576, 1536, "-wide"),
        Row("dgelu_dbias", 6304, 4096, 1024, "-vit"),
        Row("moe_fp8", 32768, 4096, 2048),
        Row("fp8_wgrad", 7168, 4096, 8192),
        *(
            Row(program, 16384, width, width, f"-{width}", both_row_forms=True)
            for program in ("layernorm", "softmax")
            for width in (2048, 1024)
        ),
    )
}
UNALIGNED_ROWS = {
    row.name: row
    for row in (
        Row("bias_gelu", 4096, 50257, 768, "-odd"),
        Row("logsumexp", 4096, 50257, 768, "-odd"),
        Row("plain", 4096, 4096, 1953, "-odd"),
        Row("plain", 16, 14336, 1953, "-odd-decode"),
    )
}
"""Rows with a size that is odd. They run only when they are named."""

"""The ways to compute a row: fgc and its peers.

A candidate binds the arguments and tensors for the results, and gives a call that returns the results.
What it does while binding, such as interleaving weights, is not timed.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from fgc.compiler import parse
from fgc.compiler.build import build_library
from fgc.compiler.tuned import lower_tuned
from fgc.runtime import Kernel
from fgc.runtime.native import load_library
from workloads import BF16, F32, FP8, HEAD, Results, Row, Workload

Call = Callable[[], Results]
Binder = Callable[[Results, Results], Call]
PEERS = ("bare", "library", "compiled", "autotuned", "quack")


@dataclass(frozen=True)
class Fgc:
    fast_math: bool
    schedule: tuple[tuple[str, object], ...] = ()
    backend: str = "cutedsl"

    @property
    def name(self) -> str:
        pinned = ",".join(f"{field}={value}" for field, value in self.schedule)
        return " ".join(
            filter(
                None, ["fgc" if self.backend == "cutedsl" else self.backend, "fast" * self.fast_math, pinned]
            )
        )

    def kernel(self, row: Row) -> Kernel:
        """Only the variant that the row's sizes want."""
        options = {"backend": self.backend, "fast_math": self.fast_math, "schedule": dict(self.schedule)}
        plan = lower_tuned(parse(row.text), row.sizes, **options).plan
        return Kernel([load_library(build_library(plan))])

    def binder(self, row: Row) -> Binder:
        kernel = self.kernel(row)

        def call(args: Results, out: Results) -> Results:
            kernel(*args, out=out)
            return out

        return lambda args, out: functools.partial(call, args, out)


@dataclass(frozen=True)
class Peer:
    name: str

    def binder(self, row: Row) -> Binder:
        if self.name in ("compiled", "autotuned"):
            mode = "default" if self.name == "compiled" else "max-autotune-no-cudagraphs"
            compiled = torch.compile(row.workload.eager, mode=mode, dynamic=False, fullgraph=True)
            return lambda args, _: lambda: compiled(*args)
        bind = {"bare": _bare, "library": _library, "quack": _quack}[self.name]
        return functools.partial(bind, row)


def candidates(
    row: Row, peers: Sequence[str], schedules: Sequence[Mapping[str, object]], exact: bool, evt: bool
) -> list[Fgc | Peer]:
    forms = [{"row_reduce": form} for form in ("cluster", "split") if row.both_row_forms]
    pinned = [Fgc(True, tuple(schedule.items())) for schedule in (*forms, *schedules)]
    fp8 = row.workload.element == FP8
    library = fp8 or row.program in ("bias_gelu", "wgrad", "residual")
    compiled = not fp8 and row.program not in ("plain", "wgrad")
    exists = {"bare": not fp8, "library": library, "compiled": compiled, "autotuned": compiled}
    exists["quack"] = not fp8 and row.program not in ("swiglu_quant", "rope", "layernorm", "softmax")
    others = [Peer(name) for name in peers if exists[name]]
    evt = evt and not row.both_row_forms and type(row.workload) is Workload
    own = [Fgc(True), *[Fgc(False)] * exact, *[Fgc(True, backend="evt")] * evt]
    return list(dict.fromkeys([*own, *pinned, *others]))


def _bare(row: Row, args: Results, out: Results) -> Call:
    return lambda: [row.workload.bare(*args)]


def _library(row: Row, args: Results, out: Results) -> Call:
    a, b = row.workload.operands(args)
    if row.workload.element == FP8:
        fast = row.program == "fp8_fast"
        return lambda: [torch._scaled_mm(a, b, *args[2:], out_dtype=BF16, use_fast_accum=fast)]
    return {
        "bias_gelu": lambda: [torch._addmm_activation(args[2], a, b, use_gelu=True)],
        "residual": lambda: [torch.addmm(args[2], a, b, out=out[0])],
        "wgrad": lambda: [torch.addmm(args[2], a, b, out_dtype=F32, out=out[0])],
    }[row.program]


def _quack(row: Row, args: Results, out: Results) -> Call:
    """QuACK's default configuration. It is imported only if it is asked for."""
    gemms = importlib.import_module("quack.gemm_interface")
    epilogues = importlib.import_module("quack.epilogue.library")
    a, b = row.workload.operands(args)
    extras = args[2:]

    def call(function: Callable[..., object], *operands: object, **options: object) -> Callable[[], object]:
        return functools.partial(function, a, b, *operands, tuned=False, **options)

    def picking(run: Callable[[], object], pick: Callable[..., Results] = lambda _: out) -> Call:
        return lambda: pick(run())

    activated = {"postact_out": out[0], "store_preact": False}
    match row.program:
        case "plain":
            return picking(call(gemms.gemm, out=out[0]))
        case "bias_gelu":
            return picking(call(gemms.gemm_act, bias=extras[0], activation="gelu_tanh_approx", **activated))
        case "residual":
            return picking(call(gemms.gemm_add, extras[0], out=out[0]))
        case "wgrad":
            return picking(call(gemms.gemm_add_inplace, out[0]))
        case "swiglu":
            b = torch.stack(args[1].chunk(2), dim=1).flatten(0, 1).T
            return picking(call(gemms.gemm_act, activation="swiglu", **activated))
        case "moe_swiglu":
            b = torch.stack(args[1].chunk(2, dim=1), dim=2).flatten(1, 2).mT
            starts = torch.cat([extras[0].new_zeros(1), extras[0]])
            return picking(call(gemms.gemm_act, activation="swiglu", cu_seqlens_m=starts, **activated))
        case "dswiglu":
            return picking(
                call(gemms.gemm_dact, extras[0], activation="swiglu", dx_out=out[0], postact_out=out[1])
            )
        case "dgelu_dbias":
            run = call(epilogues.dgelu_dbias_mod, extras[0], out={"D": out[0], "postact": out[1]})
            return picking(run, lambda results: [*out[:2], results["dbias"]])
        case "residual_rms":
            run = call(
                gemms.gemm_rms, C=extras[0], norm_weight=extras[1], premult_out=out[0], out=out[1], eps=1e-6
            )
            return picking(run, lambda results: [*out[:2], results[1]])
        case "head_rmsnorm":
            weights = extras[0].repeat(row.n // HEAD)
            return picking(call(epilogues.qknorm_epi, out={"D": out[0]}, qk=extras[0], w=weights))
        case "logsumexp":
            return picking(call(epilogues.lse_epi, store_d=False), lambda results: [results["lse"]])
    raise ValueError(f"QuACK has no call for {row.program}")

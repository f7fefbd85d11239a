"""The ways to compute a row: fgc and its peers.

A candidate binds the arguments and tensors for the results, and gives a call that returns the results.
What it does while binding, such as interleaving weights, is not timed.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepgemm_peer
import quack_peer
import torch
from fgc.compiler import compile, parse
from fgc.compiler.driver.variants import Variants, variants_of
from fgc.runtime import Kernel
from workloads import BF16, F32, FP8, Call, Results, Row

Binder = Callable[[Results, Results], Call]
PEERS = ("bare", "library", "compiled", "autotuned", "deepgemm", "quack", "quack-tuned")


@dataclass(frozen=True)
class Fgc:
    fast_math: bool
    schedule: tuple[tuple[str, object], ...] = ()
    backend: str = "cutedsl"
    tuning: Path | None = None

    @property
    def name(self) -> str:
        pinned = ",".join(f"{field}={value}" for field, value in self.schedule)
        backend = "fgc" if self.backend == "cutedsl" else self.backend
        return " ".join(filter(None, [backend, "fast" * self.fast_math, "tuned" * bool(self.tuning), pinned]))

    def is_tuned(self, row: Row) -> bool:
        if not (self.tuning and self.tuning.exists()):
            return False
        with warnings.catch_warnings(action="ignore"):
            return self._variants(row).for_contiguous(row.sizes).tuned

    @property
    def _options(self) -> dict[str, Any]:
        options = {"backend": self.backend, "fast_math": self.fast_math, "schedule": dict(self.schedule)}
        return options | {"tuning": self.tuning}

    def _variants(self, row: Row) -> Variants:
        return variants_of(parse(row.text), [], **self._options)

    def warm(self, row: Row) -> None:
        """Fills the disk cache with what the first call will build."""
        compile(row.text, shapes=[row.sizes], **self._options)

    def kernel(self, row: Row) -> Kernel:
        """As a user gets it, with no `shapes`."""
        return compile(row.text, **self._options)

    def binder(self, row: Row) -> Binder:
        kernel = self.kernel(row)

        def call(args: Results, out: Results) -> Results:
            kernel(*args, out=out)
            return out

        return lambda args, out: functools.partial(call, args, out)


@dataclass(frozen=True)
class Peer:
    name: str
    config: tuple[tuple[str, object], ...] = ()  # QuACK's, where it is tuned

    def binder(self, row: Row) -> Binder:
        if self.name in ("compiled", "autotuned"):
            mode = "default" if self.name == "compiled" else "max-autotune-no-cudagraphs"
            compiled = torch.compile(row.workload.eager, mode=mode, dynamic=False, fullgraph=True)
            return lambda args, _: lambda: compiled(*args)
        if self.name.startswith("quack"):
            return functools.partial(quack_peer.bind, row, dict(self.config))
        return functools.partial(
            {"bare": _bare, "library": _library, "deepgemm": deepgemm_peer.bind}[self.name], row
        )


def candidates(
    row: Row,
    peers: Sequence[str],
    schedules: Sequence[Mapping[str, object]],
    exact: bool,
    evt: bool,
    tuning: Path | None = None,
    quack_config: Mapping[str, object] | None = None,
) -> list[Fgc | Peer]:
    """Tuned fgc and tuned QuACK take part only where they have been tuned for the row."""
    forms = [{"row_reduce": form} for form in ("cluster", "split") if row.both_row_forms]
    pinned = [Fgc(True, tuple(schedule.items())) for schedule in (*forms, *schedules)]
    fp8 = row.workload.element == FP8
    library = row.program in ("bias_gelu", "wgrad", "residual", "fp8_rowwise", "fp8_fast", "fp8_block")
    compiled = not fp8 and row.program not in ("plain", "wgrad")
    exists = {"bare": not fp8, "library": library, "compiled": compiled, "autotuned": compiled}
    exists |= {"quack": row.program in quack_peer.PROGRAMS, "quack-tuned": bool(quack_config)}
    exists["deepgemm"] = row.program in deepgemm_peer.PROGRAMS
    configs = {"quack-tuned": tuple((quack_config or {}).items())}
    others = [Peer(name, configs.get(name, ())) for name in peers if exists[name]]
    evt = evt and not row.both_row_forms
    tuned = Fgc(True, tuning=tuning)
    own = [
        Fgc(True),
        *[tuned] * tuned.is_tuned(row),
        *[Fgc(False)] * exact,
        *[Fgc(True, backend="evt")] * evt,
    ]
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

"""What the backend and `flex_gemm` did with each matmul."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace

_LOG = logging.getLogger("fgc")


@dataclass(frozen=True)
class Decision:
    """About a matmul, several in a kernel, or a pass with none. `program` is None if Inductor keeps it."""

    graph: str
    module: str
    source: str
    shape: tuple[int, ...]
    reason: str
    products: int = 1
    """How many matmuls share the kernel."""
    program: str | None = None

    @property
    def fused(self) -> bool:
        return self.program is not None

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.shape))
        shared = f"{self.products} matmuls of " * (self.products > 1)
        where = self.module or self.source
        return f"{self.graph}: {'fused' if self.fused else 'left'} {shared}{shape} in {where}: {self.reason}"


class Report(tuple[Decision, ...]):
    """Decisions in the order in which they were made. As text, repeated layers share a line."""

    def __str__(self) -> str:
        fused, total = (sum(each.products for each in self if each.fused or every) for every in (False, True))
        texts = Counter(str(replace(each, module=re.sub(r"\b\d+\b", "*", each.module))) for each in self)
        lines = (f"{text}{f' [{n} times]' * (n > 1)}" for text, n in texts.items())
        return "\n".join([f"fgc fused {fused} of {total} matmuls", *lines])


_decisions: list[Decision] = []


def record(decision: Decision) -> None:
    _LOG.info("%s", decision)
    _decisions.append(decision)


def report(clear: bool = False) -> Report:
    """What has been decided in this process. With `clear`, the next report starts afresh."""
    result = Report(_decisions)
    if clear:
        del _decisions[: len(result)]
    return result

"""What `fgc selftest` runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...compiler import parse
from ...compiler.driver.variants import Variants, variants_of

_PROGRAMS = Path(__file__).with_name("programs.mlir")


@dataclass(frozen=True)
class Case:
    """A function of programs.mlir, and the sizes at which it is both checked and timed."""

    entry: str
    sizes: Mapping[str, int]

    def variants(self, arch: str | None, backend: str | None) -> Variants:
        return variants_of(parse(_PROGRAMS), [], entry=self.entry, arch=arch, backend=backend)


def _case(entry: str, m: int, n: int, k: int, **others: int) -> Case:
    return Case(entry, {"M": m, "N": n, "K": k, **others})


CASES = {
    "dense": _case("bias_gelu", 2048, 2048, 1024),
    "ragged": _case("bias_gelu", 1999, 1496, 520),  # no tile divides any of these
    "unaligned": _case("plain", 333, 515, 259),  # nor does TMA take these rows in place
    "small-m": _case("plain", 7, 2048, 4096),
    "transposed": _case("wgrad", 520, 776, 4000),
    "gate": _case("swiglu", 2000, 2816, 1024),
    "softmax": _case("softmax", 2000, 1000, 512),
    "row-reduce": _case("cross_entropy", 500, 5000, 512),
    "column-reduce": _case("drelu_dbias", 2000, 1000, 512),
    "two-gemms": _case("mlp", 1000, 2048, 512),
    "grouped": _case("moe_swiglu", 2000, 1024, 512, G=8),
    "int8": _case("int8_zero_point", 1000, 2048, 1024),
    "int4-weights": _case("w4a16", 16, 2048, 2048),
    "fp8": _case("fp8_rowwise", 1000, 2048, 1024),
    "fp8-block": _case("fp8_block", 1000, 2048, 1024),
    "mxfp8": _case("mxfp8_linear", 1000, 2048, 1024),
    "nvfp4": _case("nvfp4_linear", 1000, 2048, 1024),
    "large": _case("plain", 4096, 4096, 2048),
}
"""The checker limits the sizes: its time and memory grow with the elements of the operands and results."""

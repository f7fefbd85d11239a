"""The GPU architectures that kernels are built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`capability` says which instructions the code may use, and `machine` what it is assembled for.

    The two differ only where a test runs an older GPU's code on a newer one.
    """

    machine: str
    capability: int
    shared_bytes: int  # for one CTA
    multiprocessors: int  # of a typical card, for estimates

    @property
    def runs_on(self) -> int:
        """The compute capability of the GPUs that run it, as 10 * major + minor."""
        return int(self.machine.removeprefix("sm_").removesuffix("a"))

    @property
    def wgmma(self) -> bool:
        return self.machine == "sm_90a"

    @property
    def tcgen05(self) -> bool:
        return self.machine in ("sm_100a", "sm_103a", "sm_110a")

    @property
    def fp8(self) -> bool:
        """Whether it has instructions that convert and multiply fp8."""
        return self.capability >= 89


TARGETS = {
    machine: Target(machine, capability, kibibytes * 1024, multiprocessors)
    for machines, capability, kibibytes, multiprocessors in (
        (("sm_80",), 80, 163, 108),
        (("sm_86",), 86, 99, 82),
        (("sm_87",), 87, 163, 16),
        (("sm_89",), 89, 99, 128),
        (("sm_90", "sm_90a"), 90, 227, 132),
        (("sm_100", "sm_100a"), 100, 227, 148),
        (("sm_103", "sm_103a"), 103, 227, 148),
        (("sm_110", "sm_110a"), 110, 227, 20),
        (("sm_120",), 120, 99, 170),
        (("sm_121",), 121, 99, 48),
    )
    for machine in machines
}
"""A name that ends in "a" may use the tensor-core instructions that only its own generation has."""


DEFAULT_ARCH = "sm_90a"
"""The target where nothing names one, and no GPU suggests one."""


def own_arch(capability: int) -> str | None:
    """The target that makes the most of a GPU, or None if it has none."""
    return next((name for name in (f"sm_{capability}a", f"sm_{capability}") if name in TARGETS), None)

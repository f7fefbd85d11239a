"""The GPU that every cost model describes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Rates and latencies, in cycles of its SMs."""

    multiprocessors: int
    multiprocessors_in_large_clusters: int  # clusters of over two CTAs do not fill every GPC
    registers: int  # in an SM
    reserved_shared_bytes: int  # that the driver takes for each CTA
    instruction_cache_bytes: int
    memory_bytes_per_cycle: float  # for the whole GPU, as are the next two
    l2_bytes_per_cycle: float
    strided_copy_bytes_per_cycle: float
    l2_bytes_per_cycle_and_sm: float
    launch_cycles: float
    tma_latency: float
    load_latency: float


H100 = Machine(
    multiprocessors=132,
    multiprocessors_in_large_clusters=120,
    registers=65536,
    reserved_shared_bytes=1024,
    instruction_cache_bytes=128 * 1024,
    memory_bytes_per_cycle=1700,
    l2_bytes_per_cycle=8500,
    strided_copy_bytes_per_cycle=1100,
    l2_bytes_per_cycle_and_sm=40,
    launch_cycles=3100,
    tma_latency=2200,
    load_latency=1000,
)
"""The only GPU that has been timed. For others, the models change the count of SMs and the shared memory."""

"""Random programs and schedules for fgc's own SM100 mainloop, and its plans for an H100."""

import random
from dataclasses import replace
from pathlib import Path

import sm100_stand_in
from fgc.backends.plan import PRELUDE
from fgc.compiler import CompileError, parse
from fgc.compiler.driver.lowering import lower
from programs import FEATURES, MAINLOOPS, random_program

PINNED = {"mainloop": "tcgen05"}
REFUSED = ("groups of K plain", "groups of K blocked", "packed along N")
"""Those of `microscaled.PROGRAMS` that it cannot take."""
ONE_SM, TWO_SMS = ({"tile_n": 64, "cluster_m": ctas, "cluster_n": 1} for ctas in (1, 2))
ENDS = {
    "gather, multicast B": TWO_SMS | {"cluster_n": 2},
    "gather along K, unaligned": ONE_SM,
    "sum, stream-K": TWO_SMS,
    "sum, empty terms": ONE_SM,
    "fp8 sum, blocks": TWO_SMS,
}
"""Some of `end_cases.CASES`, whose names tell of Hopper's schedules, with schedules for this mainloop."""
JOINED = """
epi.func @joined(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %v: tensor<K x V x bf16>) {
  %wide = epi.matmul %x, %w
  %narrow = epi.matmul %x, %v
  %y = epi.relu %narrow
  epi.return %wide, %y
}
"""


def random_case(seed, max_size=200):
    """A program, and the first of some random schedules that it allows."""
    rng = random.Random(seed)
    features = rng.sample(FEATURES, rng.randint(1, 3))
    program = random_program(seed, features, max_size, rng.choice([None, rng.choice(MAINLOOPS)]))
    for _ in range(3):
        schedule = PINNED | {
            "tile_n": rng.choice([32, 48, 64, 64, 96, 128, 192, 256]),
            "cluster_m": rng.choice([1, 2]),
            "cluster_n": rng.choice([1, 1, 2]),
            "stages": rng.choice([2, 3, 4]),
        }
        try:
            lower(parse(program.text), arch="sm_100a", schedule=schedule, shapes=[program.sizes])
            return program, schedule
        except CompileError:
            continue
    return program, PINNED


def for_hopper(plan, scratch=None):
    """An sm_100a plan as one for sm_90a, with `tcgen05`'s stand-in. `scratch` is as for `StandIn`."""

    def converted(launch):
        if "Sm100Gemm(" not in launch.source:
            return launch
        stand_in = Path(sm100_stand_in.__file__).read_text()
        kernels = launch.source.replace("= Sm100Gemm(", f"= functools.partial(StandIn, scratch={scratch})(")
        source = f"{PRELUDE}\n{stand_in}\n{kernels}"  # by which a build knows CuTeDSL's source
        most = sm100_stand_in.MOST_CTAS // launch.cluster
        return replace(launch, source=source, threads=launch.threads + 128, most_clusters=most)

    return replace(plan, arch="sm_90a", launches=tuple(map(converted, plan.launches)))

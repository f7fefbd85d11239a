"""Random programs and schedules for fgc's own SM100 mainloop."""

import random

from fgc.compiler import CompileError, parse
from fgc.compiler.driver.lowering import lower
from programs import FEATURES, MAINLOOPS, random_program

PINNED = {"mainloop": "tcgen05"}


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

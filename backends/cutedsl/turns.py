"""Which tile a cluster takes at each of its turns. Ping-pong teams take every other turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..schedule import TURN_SLOTS
from . import ptx
from .dsl import Value, as_value, loop, repeat, when
from .tile import Team
from .walks import Walk


class Turn(NamedTuple):
    """The cluster's `work`, and that of its turn before, which is negative at the first."""

    work: Value
    previous: Value
    done: Callable[[], None]
    """Tells that this warp has finished with the operands."""


Visit = Callable[..., Sequence[Value]]
"""Takes a `Turn` and a state, and gives the next state."""


class Turns:
    """The clusters take the tiles in rotation."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk

    def initialise(self) -> None:
        """One thread calls this."""

    def hand_out(self, warp: Value) -> None:
        """Each warp that does not compute calls this."""

    def each(
        self, first: Value | int, step: int, visit: Visit, state: Sequence[Value], alone: bool = False
    ) -> tuple[list[Value], Value | None]:
        """Visits every `step`th turn from `first` on, as a warp or as one thread `alone`.

        Gives the last state, and whether the turn that found no work had been expected to.
        """
        walk = self.walk

        def body(work: Value, *carried: Value) -> Sequence[Value]:
            return visit(Turn(work, work - walk.clusters, lambda: None), *carried)

        return loop(walk.first + walk.clusters * first, walk.work, walk.clusters * step, body, state), None

    def expects_next(self, turn: Turn) -> Value:
        return turn.work + self.walk.clusters < self.walk.work


class DynamicTurns(Turns):
    """After its first tile, a cluster takes the next that no other has, so that a slow one does fewer.

    A spare warp of the cluster's first block draws tiles from a counter, and posts them to every block.
    A slot holds the work, the previous work, a barrier for "posted" and one for "done".
    """

    def __init__(self, walk: Walk, team: Team, offset: int) -> None:
        super().__init__(walk)
        self.team, self.slots = team, team.shared + offset

    def _slot(self, number: Value | int) -> Value:
        return self.slots + number % TURN_SLOTS * 24

    def initialise(self) -> None:
        for number in range(TURN_SLOTS):
            ptx.init_barrier(self._slot(number) + 8, 1)
            ptx.init_barrier(
                self._slot(number) + 16, self.walk.schedule.cluster * (1 + self.team.threads // 32)
            )

    def hand_out(self, warp: Value) -> None:
        walk, lane, s = self.walk, self.team.lane, self.walk.schedule
        assert walk.program.counter is not None
        counter = walk.program.counter.base

        def post(number: Value, previous: Value) -> tuple[Value, list[Value]]:
            """It ends two turns past the last tile, when no block can still tell this one that it is done."""
            slot, busy = self._slot(number), previous < walk.work
            ptx.wait(slot + 16, number // TURN_SLOTS & 1 ^ 1, "cluster")
            drawn = ptx.shuffle(ptx.count_up(counter, lane.equals(0) & (number > 0)), "idx", 0)
            work = (number > 0).select(walk.clusters + drawn, walk.first)
            with when((lane < s.cluster) & (s.pingpong or busy)):
                if s.cluster > 1:
                    posted = ptx.in_block(slot + 8, lane)
                    ptx.expect_bytes(posted, 8, "cluster")
                    ptx.send(ptx.in_block(slot, lane), ptx.join(work, previous), posted)
                else:
                    ptx.store_shared(slot, 8, [work, previous])
                    ptx.arrive(slot + 8, "cta", lane.equals(0))
            return busy, [number + 1, work]

        with when(warp.equals(1) & (ptx.special("ctaid.x") % s.cluster).equals(0)):
            repeat(post, [as_value(0), as_value(-1)])

    def each(
        self, first: Value | int, step: int, visit: Visit, state: Sequence[Value], alone: bool = False
    ) -> tuple[list[Value], Value | None]:
        def receive(number: Value, _: Value, __: Value, *carried: Value) -> tuple[Value, list[Value]]:
            ptx.wait(self._slot(number) + 8, number // TURN_SLOTS & 1, "cluster")
            posted = ptx.load_shared(self._slot(number), 8)
            work, previous = posted if alone else (ptx.shuffle(each, "idx", 0) for each in posted)
            return work < self.walk.work, [number, work, previous, *carried]

        def body(number: Value, work: Value, previous: Value, *carried: Value) -> list[Value]:
            def done() -> None:
                one = as_value(1, "i1") if alone else self.team.lane.equals(0)
                ptx.arrive(ptx.in_block(self._slot(number) + 16, 0), "cluster", one)

            return [number + step, work, previous, *visit(Turn(work, previous, done), *carried)]

        _, _, previous, *last = repeat(receive, [as_value(first), as_value(0), as_value(0), *state], body)
        return last, previous.compare("ult", self.walk.work)

    def expects_next(self, turn: Turn) -> Value:
        return as_value(1, "i1")

"""Makes one launch of the printed kernels of joined GEMMs."""

from collections.abc import Sequence

from ....backends.plan import PRELUDE
from ....dialects import tile
from ....dialects.core.diagnostics import error
from ....dialects.core.dims import Dim, total
from ...schedule.joining import MOST_JOINED, can_be_joined
from ...schedule.mainloops import schedule_of


def check_joined(gemms: Sequence[tile.GemmOp], user: str) -> None:
    """Their schedules may have been written by hand."""
    schedules = [schedule_of(gemm, user) for gemm in gemms]
    shapes = {(each.threads, each.cluster) for each in schedules}
    if len(gemms) > MOST_JOINED or len(shapes) > 1 or not all(map(can_be_joined, schedules)):
        raise error(
            gemms[-1],
            f"a launch joins up to {MOST_JOINED} GEMMs, with equal CTAs, equal clusters of at most 2, "
            "and static tile schedulers",
        )


def join_launches(launches: Sequence[tile.LaunchOp]) -> None:
    """The parameter has each kind of field for all the GEMMs in turn."""
    fields, first = [op.attr("launch") for op in launches], launches[0]
    counts = [len(op.operands) - len(each["views"]) for op, each in zip(launches, fields, strict=True)]
    buffers = [value for op, count in zip(launches, counts, strict=True) for value in op.operands[:count]]
    viewed = [value for op, count in zip(launches, counts, strict=True) for value in op.operands[count:]]
    launch = tile.LaunchAttr.of(
        **{name: fields[0][name] for name in ("threads", "cluster", "spread")},
        **{name: [item for each in fields for item in each[name]] for name in ("views", "sizes")},
        shared_bytes=max(each["shared_bytes"] for each in fields),
        work=(work := total(Dim.of(each["work"]) for each in fields)),
        limited=list(dict.fromkeys([work, *(size for each in fields for size in each["limited"])])),
    )
    parts = (f"{op.attr('source').removeprefix(PRELUDE)}parts.append(kernel)\n" for op in launches)
    source = f"{PRELUDE}\n\nparts = []\n{''.join(parts)}\nkernel = JoinedGemms(parts)\n"
    attrs = {"launch": launch, "source": source}
    block = first.parent
    assert block is not None
    joined = tile.LaunchOp.build([*buffers, *viewed], attrs, location=first.location, facts=first.facts)
    block.insert_op_after(joined, launches[-1])
    for op in launches:
        block.erase_op(op)

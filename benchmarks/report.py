"""Results files and tables."""

import itertools
import json
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
FAST, TUNED, EXACT, EVT = "fgc fast", "fgc fast tuned", "fgc", "evt fast"
FORM_TITLES = {
    "forward": "Forward",
    "dgrad": "Input gradient",
    "wgrad": "Weight gradient",
    "grouped": "Grouped",
}


def environment() -> dict[str, object]:
    import torch  # the page is made without it

    wanted = ("fgc", "torch", "triton", "nvidia-cutlass-dsl", "quack-kernels", "deep_gemm")
    versions = {name: each.version for name in wanted for each in metadata.distributions(name=name)}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"device": device, "cuda": torch.version.cuda, "python": platform.python_version(), **versions}


def write_results(path: Path, results: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"environment": environment(), **results}, indent=1) + "\n")


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def fastest(times: Mapping[str, float], names: Iterable[str]) -> float | None:
    return min((times[name] for name in names if name in times), default=None)


def ratios(row: Mapping[str, Any], name: str) -> list[float | None]:
    """The times of QuACK, of the faster compiled mode and of the fastest whole peer, over that of `name`."""
    times = row["microseconds"]
    quack = ["quack", "quack-tuned"]
    whole = [
        "library",
        "compiled",
        "autotuned",
        "deepgemm",
        *quack,
        *(["bare"] if row["program"] == "plain" else []),
    ]
    peers = (fastest(times, names) for names in (quack, ["compiled", "autotuned"], whole))
    return [peer / times[name] if peer and name in times else None for peer in peers]


def speed(case: Mapping[str, Any]) -> float:
    """fgc's over the peer's, for a shape of the sweep."""
    return case["microseconds"]["peer"] / case["microseconds"]["fgc"]


def sweep_table(cases: Sequence[Mapping[str, Any]]) -> str:
    def line(title: str, its: Sequence[Mapping[str, Any]]) -> list[str]:
        speeds, worst = list(map(speed, its)), min(its, key=speed)
        mean, slow = statistics.geometric_mean(speeds), sum(each < 0.93 for each in speeds)
        sizes = " \N{MULTIPLICATION SIGN} ".join(str(worst["sizes"][name]) for name in "MNK")
        return [title, str(len(its)), f"{mean:.3f}", str(slow), f"{speed(worst):.2f} at {sizes}"]

    by_form = {title: [each for each in cases if each["form"] == form] for form, title in FORM_TITLES.items()}
    lines = (line(title, its) for title, its in ({"All": cases} | by_form).items() if its)
    return markdown(["Form", "Shapes", "Geometric mean", "Under 0.93", "Worst"], lines)


def _over_fastest_peer(row: Mapping[str, Any]) -> float:
    """fgc's speed. Its time is the row's first."""
    own, *peers = row["microseconds"].values()
    return min(peers, default=own) / own


def operands_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    def line(name: str, row: Mapping[str, Any]) -> list[str]:
        (_, own), *peers = row["microseconds"].items()
        times = "; ".join(f"{peer} {time:.1f}" for peer, time in peers)
        return [f"`{name}`", str(row["launches"]), f"{own:.1f}", times, f"{_over_fastest_peer(row):.2f}"]

    return markdown(
        ["Row", "Kernels", "fgc", "Peers", "Speed over the fastest"], itertools.starmap(line, rows.items())
    )


def quantised_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """The rows of `operands_table` that are named `format-projection-tokens`, in ranges of tokens."""

    def line(title: str, kind: str, least: int, most: int) -> list[str]:
        speeds = {
            name: _over_fastest_peer(row)
            for name, row in rows.items()
            if name.startswith(kind) and least <= int(name.rpartition("-")[2]) <= most
        }
        worst = min(speeds, key=speeds.__getitem__)
        mean = statistics.geometric_mean(speeds.values())
        return [title, str(len(speeds)), f"{mean:.2f}", f"{speeds[worst]:.2f}, for `{worst}`"]

    lines = [
        line("int4, 1 to 32 tokens, over the fastest peer", "int4", 1, 32),
        line("int4, 64 to 4096 tokens, over the fastest peer", "int4", 64, 4096),
        line("MXFP4 experts, 1 to 64 tokens, over bf16", "mxfp4", 1, 64),
    ]
    return markdown(["Speed of", "Rows", "Geometric mean", "Least"], lines)


def suite_tables(rows: Mapping[str, Mapping[str, Any]], peers: Sequence[str]) -> str:
    def time(row: Mapping[str, Any], name: str) -> str:
        return (
            f"{row['microseconds'][name]:.1f}"
            if name in row["microseconds"]
            else "fails" * (name in row["faults"])
        )

    def scores(row: Mapping[str, Any], name: str) -> list[str]:
        return ["" if ratio is None else f"{ratio:.3f}" for ratio in ratios(row, name)]

    tuned = [TUNED] * any(time(row, TUNED) for row in rows.values())
    columns, scored = [FAST, *tuned, EXACT, EVT, *peers], ["quack/fgc", "compiled/fgc", "score"]
    main = (
        [
            name,
            "x".join(map(str, row["sizes"].values())),
            *(time(row, c) for c in columns),
            *scores(row, FAST),
            *(scores(row, each)[-1] for each in tuned),
        ]
        for name, row in rows.items()
    )
    pinned = [
        [name, candidate.removeprefix(f"{FAST} "), time(row, candidate), *scores(row, candidate)]
        for name, row in rows.items()
        for candidate in (*row["microseconds"], *row["faults"])
        if candidate not in columns
    ]
    parts = [
        "Microseconds. Ratios are to fgc with fast_math.",
        markdown(["row", "MxNxK", *columns, *scored, *["tuned score"] * len(tuned)], main),
    ]
    if pinned:
        parts.append(markdown(["row", "schedule", FAST, *scored], pinned))
    faults = [
        f"- {name}, {who}: {fault}" for name, row in rows.items() for who, fault in row["faults"].items()
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(faults)]))

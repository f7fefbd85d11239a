"""Results files and tables."""

import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
FAST, TUNED, EXACT, EVT = "fgc fast", "fgc fast tuned", "fgc", "evt fast"


def environment() -> dict[str, object]:
    import torch  # the page is made without it

    wanted = ("fgc", "torch", "triton", "nvidia-cutlass-dsl", "quack-kernels")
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
    whole = ["library", "compiled", "autotuned", *quack, *(["bare"] if row["program"] == "plain" else [])]
    peers = (fastest(times, names) for names in (quack, ["compiled", "autotuned"], whole))
    return [peer / times[name] if peer and name in times else None for peer in peers]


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

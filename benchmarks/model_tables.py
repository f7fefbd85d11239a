"""The tables and the chart of what `models.py` measures."""

from collections.abc import Iterator, Mapping
from typing import Any

import charts
from model_steps import FP8_RECIPES, ROWS
from report import markdown

BACKENDS = ("inductor", "fgc")
Rows = Mapping[str, Mapping[str, Any]]


def _in_order(rows: Rows) -> list[tuple[str, Mapping[str, Any]]]:
    return [(name, rows[name]) for name in ROWS if name in rows]


def _peak(row: Mapping[str, Any], who: str) -> str:
    peak = row.get("peak_megabytes", {}).get(who)
    return "" if peak is None else f"{peak:.0f}"


def _errors(row: Mapping[str, Any]) -> str:
    errors = row.get("gradient_errors")
    return ", ".join(f"{errors[each]:.2%}" for each in BACKENDS) if errors else ""


def _host(row: Mapping[str, Any]) -> str:
    times = row.get("host_microseconds")
    return ", ".join(f"{times[each] / 1e3:.1f}" for each in BACKENDS) if times else ""


def table(rows: Rows) -> str:
    """Where a cell has two figures, Inductor's is first."""

    def lines(name: str, row: Mapping[str, Any]) -> Iterator[list[str]]:
        if "fault" in row:
            yield [f"`{name}`", "", "", row["fault"], "", "", ""]
        for way, times in row.get("times", {}).items():
            theirs, ours = (times["milliseconds"][each] for each in BACKENDS)
            label = f"`{name}`" + ", in a CUDA graph" * (way == "replayed")
            peaks = ", ".join(filter(None, (_peak(row, each) for each in BACKENDS)))
            more = (each * (way == "called") for each in (peaks, _host(row), _errors(row)))
            yield [label, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.3f}", *more]

    header = [
        "Row",
        "Inductor, ms",
        "fgc, ms",
        "Speed over Inductor",
        "Peak MB",
        "Host, ms",
        "Gradients' error",
    ]
    return markdown(header, (line for each in _in_order(rows) for line in lines(*each)))


def peers_table(rows: Rows) -> str:
    """All that was called from Python beside the two backends."""

    def lines(name: str, row: Mapping[str, Any]) -> Iterator[list[str]]:
        times = row["times"]["called"]["milliseconds"] if "times" in row else {}
        for who in (each for each in times if each not in BACKENDS):
            yield [f"`{name}`", who, f"{times[who]:.3f}", f"{times[who] / times['fgc']:.3f}", _peak(row, who)]
        for who, fault in row.get("left_out", {}).items():
            yield [f"`{name}`", who, "", fault, ""]

    header = ["Row", "With", "ms", "The backend's speed over that", "Peak MB"]
    return markdown(header, (line for each in _in_order(rows) for line in lines(*each)))


def chart(results: Mapping[str, Any]) -> str:
    """A row that is replayed counts with its time in the CUDA graph."""
    rows = {name: row for name, row in _in_order(results["rows"]) if name not in FP8_RECIPES}
    speeds, memory = dict[str, float | None](), dict[str, float | None]()
    for name, row in rows.items():
        times, peaks = row["times"].get("replayed", row["times"]["called"]), row["peak_megabytes"]
        speeds[name] = times["milliseconds"]["inductor"] / times["milliseconds"]["fgc"]
        memory[name] = peaks["fgc"] / peaks["inductor"]
    title = f'backend="fgc" against Inductor, on an {results["environment"]["device"]}'
    return charts.bars(title, {"Speed over Inductor's": speeds, "Peak memory over Inductor's": memory})

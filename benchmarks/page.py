"""Rewrites the tables in docs/benchmarks.md, and their charts, from the results."""

import json
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import charts
import model_tables
from report import (
    EXACT,
    FAST,
    RESULTS,
    TUNED,
    fastest,
    markdown,
    operands_table,
    quantised_table,
    ratios,
    sweep_table,
)

DOCS = RESULTS.parents[1] / "docs"
PAGE, SUITE_CHART, SWEEP_CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.svg", DOCS / "sweep.svg"
MODELS_CHART = DOCS / "models.svg"
Rows = Mapping[str, Mapping[str, Any]]

_TIMES = "\N{MULTIPLICATION SIGN}"
_SIZES = f"M {_TIMES} N {_TIMES} K"
_COLUMNS = {
    "fgc": [FAST],
    "No `fast_math`": [EXACT],
    "Tuned": [TUNED],
    "Bare": ["bare"],
    "Library": ["library"],
    "Compiled": ["compiled", "autotuned"],
    "QuACK, tuned": ["quack-tuned"],
    "QuACK": ["quack"],
    "DeepGEMM": ["deepgemm"],
}
_BESIDE_THE_SUITE = ("layernorm", "softmax", "fp8_block-wide", "dgelu_dbias-vit", "moe_fp8", "fp8_wgrad")
"""Rows and programs that are shown, but are no part of the mean."""


def committed(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _in_the_mean(rows: Rows) -> Rows:
    return {name: row for name, row in rows.items() if not {name, row["program"]} & {*_BESIDE_THE_SUITE}}


def _scored(rows: Rows) -> dict[str, str]:
    """The candidates that have a score, and what the page calls each."""
    if any(TUNED in row["microseconds"] for row in rows.values()):
        return {FAST: "Score", TUNED: "Score, tuned"}
    return {FAST: "Score"}


def table(rows: Rows) -> str:
    """Columns that would be empty are left out."""

    def time(row: Mapping[str, Any], names: list[str]) -> str:
        best = fastest(row["microseconds"], names)
        refusals = (
            "Wrong" if "are wrong" in row["faults"][name] else "Refuses"
            for name in names
            if name in row["faults"]
        )
        return f"{best:.1f}" if best else next(refusals, "")

    def score(row: Mapping[str, Any], name: str) -> str:
        return f"{ratio:.2f}" if (ratio := ratios(row, name)[-1]) else ""

    columns = {
        "Row": [f"`{name}`" for name in rows],
        _SIZES: [f" {_TIMES} ".join(str(row["sizes"][name]) for name in "MNK") for row in rows.values()],
        **{title: [time(row, names) for row in rows.values()] for title, names in _COLUMNS.items()},
        **{title: [score(row, name) for row in rows.values()] for name, title in _scored(rows).items()},
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    return markdown(list(shown), zip(*shown.values(), strict=True))


def headline(rows: Rows, name: str) -> str:
    scores = [score for row in _in_the_mean(rows).values() if (score := ratios(row, name)[-1])]
    mean = f"geometric mean {statistics.geometric_mean(scores):.3f}"
    how = "Tuned" if name == TUNED else "By default"
    return f"{how}: {mean} over {len(scores)} rows, least {min(scores):.3f}"


def suite_chart(results: Mapping[str, Any]) -> str:
    rows, device = _in_the_mean(results["rows"]), results["environment"]["device"]
    series = {
        headline(rows, name): {row: ratios(rows[row], name)[-1] for row in rows} for name in _scored(rows)
    }
    return charts.bars(f"fgc's speed over the fastest peer's, on an {device}", series)


def sweep_chart(results: Mapping[str, Any]) -> str:
    device = results["environment"]["device"]
    return charts.scatter(
        f"fgc's speed over cuBLAS's or torch._grouped_mm's, on an {device}", results["cases"]
    )


def _with_table(page: str, start: str, new: str) -> str:
    text, count = re.subn(rf"(?m)^{re.escape(start)}.*\n(\|.*\n)*", lambda _: new + "\n", page, count=1)
    if not count:
        raise ValueError(f"{PAGE} has no table that starts with '{start}'")
    return text


def contents() -> dict[Path, str]:
    """What the page and the charts should hold."""
    suite, sweep, models = committed("suite"), committed("sweep"), committed("models")
    page = _with_table(PAGE.read_text("utf-8"), f"| Row | {_SIZES} |", table(suite["rows"]))
    page = _with_table(page, "| Form | Shapes |", sweep_table(sweep["cases"]))
    quantised = committed("quantised")["rows"]
    page = _with_table(page, "| Row | Kernels |", operands_table(committed("operands")["rows"]))
    page = _with_table(page, "| Speed of |", quantised_table(quantised))
    page = _with_table(page, "| Weights |", operands_table(quantised).replace("Row", "Weights", 1))
    page = _with_table(page, "| Row | Inductor, ms |", model_tables.table(models["rows"]))
    page = _with_table(page, "| Row | With |", model_tables.peers_table(models["rows"]))
    return {
        PAGE: page,
        SUITE_CHART: suite_chart(suite),
        SWEEP_CHART: sweep_chart(sweep),
        MODELS_CHART: model_tables.chart(models),
    }


def main() -> None:
    for path, text in contents().items():
        path.write_text(text, "utf-8")
    rows = committed("suite")["rows"]
    print(*(headline(rows, name) for name in _scored(rows)), sep="\n")


if __name__ == "__main__":
    main()

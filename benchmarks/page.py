"""Rewrites the suite's table in docs/benchmarks.md, and its chart, from the committed results file."""

import json
import math
import re
import statistics
from collections.abc import Mapping
from html import escape
from typing import Any

from report import EXACT, FAST, RESULTS, TUNED, fastest, markdown, ratios

DOCS = RESULTS.parents[1] / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.svg"
Rows = Mapping[str, Mapping[str, Any]]

_TIMES = "\N{MULTIPLICATION SIGN}"
_SIZES = f"M {_TIMES} N {_TIMES} K"
_COLUMNS = {
    "fgc, tuned": [TUNED],
    "fgc": [FAST],
    "fgc, default maths": [EXACT],
    "Bare": ["bare"],
    "Library": ["library"],
    "Compiled": ["compiled", "autotuned"],
    "QuACK, tuned": ["quack-tuned"],
    "QuACK": ["quack"],
}
_BESIDE_THE_SUITE = ("layernorm", "softmax")
"""Programs that are shown, but are no part of the mean."""
_COLOURS = {TUNED: "#1f5fbf", FAST: "#9dbbe8"}
_LEFT, _UNIT, _TOP, _PITCH = 130, 360, 74, 24
"""The chart's margin, the length of a score of 1, its heading's height and a row's, in pixels."""


def committed() -> dict[str, Any]:
    return json.loads((RESULTS / "suite.json").read_text())


def _scored(rows: Rows) -> dict[str, str]:
    """The candidates that have a score, and what the page calls each."""
    if any(TUNED in row["microseconds"] for row in rows.values()):
        return {TUNED: "Score, tuned", FAST: "Score, untuned"}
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
    suite = (row for row in rows.values() if row["program"] not in _BESIDE_THE_SUITE)
    scores = [score for row in suite if (score := ratios(row, name)[-1])]
    mean = f"geometric mean {statistics.geometric_mean(scores):.3f}"
    return (
        f"{'Tuned' if name == TUNED else 'Untuned'}: {mean} over {len(scores)} rows, least {min(scores):.3f}"
    )


def chart(results: Mapping[str, Any]) -> str:
    """A bar for each score, from 0, with a line where fgc is level with the fastest peer."""
    rows = {name: row for name, row in results["rows"].items() if row["program"] not in _BESIDE_THE_SUITE}
    names = list(_scored(rows))
    scores = {(row, name): ratios(rows[row], name)[-1] for row in rows for name in names}
    longest = math.ceil(_UNIT * max(1, *filter(None, scores.values())))
    width, bottom, bar = max(_LEFT + longest + 50, 640), _TOP + _PITCH * len(rows), (_PITCH - 4) // len(names)

    def text(x: int, y: int, words: str, more: str = "") -> str:
        return f'<text x="{x}" y="{y}"{more}>{escape(words)}</text>'

    def box(x: int, y: int, length: int, height: int, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{length}" height="{height}" fill="{colour}"/>'

    title = f"fgc's speed over the fastest peer's, on an {results['environment']['device']}"
    parts = [box(0, 0, width, bottom + 24, "white"), text(10, 20, title, ' font-weight="bold"')]
    for i, name in enumerate(names):
        parts += [box(10, 30 + 17 * i, 12, 12, _COLOURS[name]), text(28, 40 + 17 * i, headline(rows, name))]
    parts += [text(_LEFT + _UNIT, bottom + 15, "level", ' text-anchor="middle"')]
    for j, row in enumerate(rows):
        parts.append(text(_LEFT - 8, _TOP + _PITCH * j + 14, row, ' text-anchor="end"'))
        for i, name in enumerate(names):
            if score := scores[row, name]:
                y, length = _TOP + _PITCH * j + bar * i, round(_UNIT * score)
                parts.append(box(_LEFT, y, length, bar, _COLOURS[name]))
                x = _LEFT + max(length, _UNIT) + 5
                parts.append(text(x, y + bar // 2 + 4, f"{score:.2f}", ' font-size="10"'))
    parts.append(box(_LEFT + _UNIT, _TOP - 4, 1, bottom - _TOP + 6, "#444"))
    size = f'width="{width}" height="{bottom + 24}" viewBox="0 0 {width} {bottom + 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def rewritten(page: str, rows: Rows) -> str:
    """The page, with the table whose heading starts as `table`'s does replaced."""
    text, count = re.subn(
        rf"(?m)^\| Row \| {_SIZES} \|.*\n(\|.*\n)*", lambda _: table(rows) + "\n", page, count=1
    )
    if not count:
        raise ValueError(f"{PAGE} has no table that starts with '| Row | {_SIZES} |'")
    return text


def main() -> None:
    results = committed()
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), results["rows"]), "utf-8")
    CHART.write_text(chart(results), "utf-8")
    print(*(headline(results["rows"], name) for name in _scored(results["rows"])), sep="\n")


if __name__ == "__main__":
    main()

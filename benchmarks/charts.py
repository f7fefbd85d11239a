"""The benchmark page's charts, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from report import FORM_TITLES, speed

_BAR_COLOURS = ("#1f5fbf", "#9dbbe8")
_FORM_COLOURS = dict(zip(FORM_TITLES, ("#1f5fbf", "#d9730d", "#2b9348", "#8e44ad"), strict=True))
_LEFT, _UNIT, _TOP, _PITCH = 130, 360, 74, 24
"""The bars' margin, the length of a score of 1, the heading's height and a row's, in pixels."""
_MARGIN, _PLOT_WIDTH, _PLOT_HEIGHT = 50, 600, 300


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words)}</text>'


def _box(x: float, y: float, length: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="{height:.0f}" fill="{colour}"/>'


def _svg(width: int, height: int, title: str, parts: Sequence[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    heading = _box(0, 0, width, height, "white"), _text(10, 20, title, ' font-weight="bold"')
    return "\n".join([opening, *heading, *parts, "</svg>\n"])


def bars(title: str, series: Mapping[str, Mapping[str, float | None]]) -> str:
    """A bar for each row's score in each series, from 0, with a line at 1."""
    rows = list(next(iter(series.values())))
    longest = math.ceil(
        _UNIT * max(1, *(score or 0 for scores in series.values() for score in scores.values()))
    )
    bottom, bar, parts = _TOP + _PITCH * len(rows), (_PITCH - 4) // len(series), []
    parts += (
        _text(_LEFT - 8, _TOP + _PITCH * j + 14, row, ' text-anchor="end"') for j, row in enumerate(rows)
    )
    for i, (name, scores) in enumerate(series.items()):
        parts += [_box(10, 30 + 17 * i, 12, 12, _BAR_COLOURS[i]), _text(28, 40 + 17 * i, name)]
        for j, score in enumerate(scores.values()):
            if score:
                y, length = _TOP + _PITCH * j + bar * i, round(_UNIT * score)
                parts.append(_box(_LEFT, y, length, bar, _BAR_COLOURS[i]))
                parts.append(
                    _text(_LEFT + max(length, _UNIT) + 5, y + bar // 2 + 4, f"{score:.2f}", ' font-size="10"')
                )
    parts.append(_box(_LEFT + _UNIT, _TOP - 4, 1, bottom - _TOP + 6, "#444"))
    parts.append(_text(_LEFT + _UNIT, bottom + 15, "level", ' text-anchor="middle"'))
    return _svg(max(_LEFT + longest + 50, 640), bottom + 24, title, parts)


def scatter(title: str, cases: Sequence[Mapping[str, Any]]) -> str:
    """A dot for each shape of the sweep: its speed over the peer's, against the peer's time."""
    times, speeds = [math.log10(case["microseconds"]["peer"]) for case in cases], list(map(speed, cases))
    decades = range(math.floor(min(times)), math.floor(max(times)) + 2)
    tenths = range(math.floor(10 * min(*speeds, 0.9)), math.ceil(10 * max(*speeds, 1.1)) + 1)
    top, bottom = _MARGIN + 5, _MARGIN + 5 + _PLOT_HEIGHT

    def x(time: float) -> float:
        return _MARGIN + _PLOT_WIDTH * (time - decades[0]) / (len(decades) - 1)

    def y(ratio: float) -> float:
        return bottom - _PLOT_HEIGHT * (10 * ratio - tenths[0]) / (len(tenths) - 1)

    parts = []
    for ratio in (each / 10 for each in tenths):
        parts.append(_box(_MARGIN, y(ratio), _PLOT_WIDTH, 1, "#444" if ratio == 1 else "#e4e4e4"))
        parts.append(_text(_MARGIN - 6, y(ratio) + 4, f"{ratio:.1f}", ' text-anchor="end"'))
    for decade in decades:
        parts.append(_box(x(decade), top, 1, _PLOT_HEIGHT, "#e4e4e4"))
        parts.append(_text(x(decade), bottom + 16, f"{10**decade:g}", ' text-anchor="middle"'))
    parts.append(
        _text(_MARGIN + _PLOT_WIDTH / 2, bottom + 34, "The peer's time, in µs", ' text-anchor="middle"')
    )
    for i, (form, name) in enumerate(FORM_TITLES.items()):
        parts += [_box(10 + 150 * i, 30, 12, 12, _FORM_COLOURS[form]), _text(28 + 150 * i, 40, name)]
    for case, time, ratio in zip(cases, times, speeds, strict=True):
        parts.append(
            f'<circle cx="{x(time):.1f}" cy="{y(ratio):.1f}" r="3.5" fill="{_FORM_COLOURS[case["form"]]}"/>'
        )
    return _svg(2 * _MARGIN + _PLOT_WIDTH, bottom + 44, title, parts)

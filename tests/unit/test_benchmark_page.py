"""The benchmark page shows what the committed results file holds."""

from xml.etree import ElementTree

import page


def test_the_page_matches_the_results():
    results, text = page.committed(), page.PAGE.read_text("utf-8")
    assert page.rewritten(text, results["rows"]) == text, "run python benchmarks/page.py"
    assert page.CHART.read_text("utf-8") == page.chart(results), "run python benchmarks/page.py"


def test_scores_are_against_the_fastest_peer():
    def row(program, times, **faults):
        sizes = {"M": 1, "N": 2, "K": 3}
        return {"program": program, "sizes": sizes, "microseconds": times, "faults": faults}

    own = {"fgc fast": 20, "fgc fast tuned": 10}
    rows = {
        "rope": row("rope", own | {"bare": 1, "compiled": 50, "quack-tuned": 40}, quack="ValueError"),
        "plain": row(
            "plain", own | {"bare": 10, "quack": 30}, compiled="3 of 4 elements of result 0 are wrong"
        ),
        "softmax": row("softmax", own | {"compiled": 90}),
    }
    lines = [line.split(" | ") for line in page.table(rows).splitlines()]
    assert lines[0][2:-2] == ["fgc, tuned", "fgc", "Bare", "Compiled", "QuACK, tuned", "QuACK"]
    assert lines[2][2:] == ["10.0", "20.0", "1.0", "50.0", "40.0", "Refuses", "4.00", "2.00 |"]
    assert lines[3][2:] == ["10.0", "20.0", "10.0", "Wrong", "", "30.0", "1.00", "0.50 |"]
    chart = ElementTree.fromstring(page.chart({"rows": rows, "environment": {"device": "A & B"}}))
    words = [each.text for each in chart]
    assert "Tuned: geometric mean 2.000 over 2 rows, least 1.000" in words
    assert "softmax" not in words

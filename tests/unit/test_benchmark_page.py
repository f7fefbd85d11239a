"""The benchmark page shows what the committed results file holds."""

from xml.etree import ElementTree

import page


def test_the_page_matches_the_results():
    for path, text in page.contents().items():
        assert path.read_text("utf-8") == text, "run python benchmarks/page.py"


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
    assert lines[0][2:-2] == ["fgc", "Tuned", "Bare", "Compiled", "QuACK, tuned", "QuACK"]
    assert lines[2][2:] == ["20.0", "10.0", "1.0", "50.0", "40.0", "Refuses", "2.00", "4.00 |"]
    assert lines[3][2:] == ["20.0", "10.0", "10.0", "Wrong", "", "30.0", "0.50", "1.00 |"]
    chart = ElementTree.fromstring(page.suite_chart({"rows": rows, "environment": {"device": "A & B"}}))
    words = [each.text for each in chart]
    assert "Tuned: geometric mean 2.000 over 2 rows, least 1.000" in words
    assert "softmax" not in words


def test_the_sweep_is_summed_up_for_each_form():
    def case(form, m, ours, peer):
        return {"form": form, "sizes": {"M": m, "N": 2, "K": 3}, "microseconds": {"fgc": ours, "peer": peer}}

    cases = [case("forward", 1, 10, 40), case("forward", 7, 20, 5), case("grouped", 9, 100, 800)]
    lines = page.sweep_table(cases).replace("\N{MULTIPLICATION SIGN}", "x").splitlines()
    assert lines[2:] == [
        "| All | 3 | 2.000 | 1 | 0.25 at 7 x 2 x 3 |",
        "| Forward | 2 | 1.000 | 1 | 0.25 at 7 x 2 x 3 |",
        "| Grouped | 1 | 8.000 | 0 | 8.00 at 9 x 2 x 3 |",
    ]
    chart = ElementTree.fromstring(page.sweep_chart({"cases": cases, "environment": {"device": "A"}}))
    heights = [float(each.get("cy")) for each in chart if each.tag.endswith("circle")]
    assert heights[2] < heights[0] < heights[1]

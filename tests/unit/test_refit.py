"""The script that refits a cost model finds the weights that made some timings."""

import dataclasses
import itertools
import json

import pytest
import refit
from fgc.backends.variant import Variant
from fgc.compiler import parse
from fgc.compiler.driver.program import Program
from fgc.compiler.tuning.space import resolved
from fgc.passes.schedule.mainloops import named
from workloads import EXAMPLES

TEXT = (EXAMPLES / "bias_gelu.mlir").read_text()
SHAPES = [
    {"M": m, "N": n, "K": k}
    for m, n, k in itertools.product((1024, 4096, 8192), (2048, 4096, 8192), (128, 256, 512, 2048))
]


def write_timings(path, mainloop, truth):
    """As if a GPU behaved as the model does with the weights `truth`."""
    program = Program(parse(TEXT), fast_math=True, schedule={"mainloop": mainloop.name})
    trials = [
        {
            "schedules": resolved(program, Variant(), [{"tile_m": m, "tile_n": n}]),
            "microseconds": 1,
            "local_bytes": 0,
        }
        for m, n in itertools.product((64, 128), (64, 128, 256))
    ]
    cases = [{"program": "f", "sizes": sizes, "screenings": [trials]} for sizes in SHAPES]
    results = {"options": {"exact": False}, "programs": {"f": TEXT}, "cases": cases}
    path.write_text(json.dumps(results))
    (timings,) = refit.timings(path, mainloop)
    for case, times in zip(cases, timings.estimates(truth).T / refit._CYCLES_PER_MICROSECOND, strict=True):
        case["screenings"] = [
            [{**trial, "microseconds": us} for trial, us in zip(trials, times, strict=True)]
        ]
    path.write_text(json.dumps(results))


@pytest.mark.parametrize(("name", "weight"), [("wgmma", "epilogue_start"), ("mma_sync", "barrier")])
def test_the_fit_explains_timings_that_the_old_weights_do_not(name, weight, tmp_path, capsys):
    mainloop, path = named(name, "cutedsl"), tmp_path / "timings.json"
    old = mainloop.weights
    write_timings(path, mainloop, dataclasses.replace(old, **{weight: 8 * getattr(old, weight)}))
    data = list(refit.timings(path, mainloop))
    new = refit.fit(old, data)
    before, after = (max(abs(each.errors(weights)).max() for each in data) for weights in (old, new))
    assert after < before / 2
    assert getattr(new, weight) > 1.3 * getattr(old, weight)

    refit.main([str(path), "--check", str(path), "--mainloop", name])
    printed = capsys.readouterr().out
    assert all(f"    {field.name}: float = " in printed for field in dataclasses.fields(old))
    assert "| held out | 36 | new |" in printed


@pytest.mark.parametrize(("text", "cause"), [(None, "cannot read"), ("{", "not as model"), ("{}", "not as")])
def test_a_bad_file_is_named_as_such(text, cause, tmp_path):
    if text:
        (tmp_path / "timings.json").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        refit.main([str(tmp_path / "timings.json")])

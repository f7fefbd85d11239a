"""Tuning files: what they hold, and which entry serves. None of this needs a GPU."""

import dataclasses
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fgc.backends.variant import Variant, pack_layouts, parse_layouts
from fgc.compiler import CompileError, compile, parse
from fgc.compiler.driver.program import Program
from fgc.compiler.driver.variants import variants_of
from fgc.compiler.tuning import file, lookup
from fgc.compiler.tuning.space import resolved
from fgc.dialects.tile.attributes import canonical_fields
from fgc.tools.cli import main
from mock_cuda import timing

PLAIN = Path(__file__).parents[2] / "examples" / "plain.mlir"
MODULE = parse(PLAIN)
THIN, WIDE, DEEP = ({"M": m, "K": 4096, "N": n} for m, n in ((16, 4096), (16, 6144), (4096, 4096)))
B_TRANSPOSED = parse_layouts("b_transposed")
FIRST_RELEASE = """{"format": "fgc-tuning", "version": 1, "entries": [{
  "name": "plain", "backend": "cutedsl", "arch": "sm_90a", "fast_math": false, "batch_invariant": false,
  "pinned": {}, "flipped": 0, "gpu": "NVIDIA H100 80GB HBM3", "shapes": [{"M": 16, "K": 4096, "N": 4096}],
  "schedules": [{"tile_m": 64, "tile_n": 96, "pingpong": false, "cluster_m": 1, "cluster_n": 1, "stages": 5,
                 "epilogue_n": 32, "input_stages": 2, "output_stages": 2, "panel": 7, "split_k": 2}],
  "program": PROGRAM, "microseconds": [14.1], "untuned_microseconds": [17.5]}]}
""".replace("PROGRAM", json.dumps(PLAIN.read_text()))
SCHEDULE = canonical_fields(json.loads(FIRST_RELEASE)["entries"][0]["schedules"][0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def entry(panel, *shapes, schedule=SCHEDULE, **fields):
    text, schedules = Program(MODULE).text, [schedule | {"raster_swizzle": panel}]
    made = file.Entry("plain", "cutedsl", "sm_90a", False, False, {}, 0, "H100", [*shapes], schedules, text)
    return dataclasses.replace(made, **fields)


def write(path, *entries):
    for each in entries:
        file.add(path, each, {})


def schedule_at(path, sizes, layouts=frozenset(), shapes=(), **options):
    variants = variants_of(MODULE, shapes, tuning=path, **options)
    (gemm,) = variants.program.lower(variants.for_call(sizes, layouts)).gemms
    return gemm.attr("schedule")


def panel(*arguments, **options):
    """The `panel` that a call runs with. Every entry here has its own."""
    return schedule_at(*arguments, **options)["raster_swizzle"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_opens_and_later_fields_take_their_defaults(path, encoding):
    path.write_text(FIRST_RELEASE, encoding=encoding, newline="\r\n")
    fields = lookup.tuned_fields("cutedsl")
    assert schedule_at(path, THIN).given == {field.name: field.default for field in fields} | SCHEDULE


def test_the_nearest_entry_serves_calls_within_a_factor_of_two(path):
    write(path, entry(3, THIN), entry(5, WIDE), entry(7, DEEP))
    assert [panel(path, sizes) for sizes in (THIN, WIDE, DEEP, THIN | {"M": 12, "N": 4000})] == [3, 5, 7, 3]
    assert {panel(path, THIN | {"M": 33}), panel(path, THIN, B_TRANSPOSED)}.isdisjoint({3, 5, 7})


def test_an_entry_gives_way_at_sizes_where_its_last_wave_is_nearly_empty(path):
    whole_wave = {"M": 128 * 11, "K": 4096, "N": 256 * 12}
    write(path, entry(3, whole_wave, schedule={"tile_m": 128, "tile_n": 256, "pingpong": False, "stages": 4}))
    assert panel(path, whole_wave | {"M": 128 * 11 - 8}) == 3
    assert panel(path, whole_wave | {"M": 128 * 12}) != 3


def test_an_entry_for_aligned_tensors_serves_unaligned_ones_but_not_the_reverse(path):
    odd = THIN | {"K": 4095}
    unaligned = Program(MODULE).layouts_for(odd)
    sm80 = resolved(Program(MODULE, schedule={"mainloop": "mma_sync"}), Variant(unaligned))[0]
    write(path, entry(5, odd, schedule=sm80, flipped=pack_layouts(unaligned)))
    assert (panel(path, odd, unaligned), panel(path, THIN) != 5) == (5, True)
    write(path, entry(3, THIN))
    calls = [(odd, unaligned), (THIN,), (THIN, parse_layouts("a_unaligned"))]
    assert [panel(path, *each) for each in calls] == [5, 3, 3]


def test_an_early_entry_for_an_odd_shape_is_built_for_aligned_tensors_too(path):
    write(path, entry(3, odd := THIN | {"K": 4095}))
    _, *tuned = variants_of(MODULE, [], tuning=path).wanted()
    assert [each.layouts for each in tuned] == [Program(MODULE).layouts_for(odd), frozenset()]
    assert [each.gemms[0]["raster_swizzle"] for each in tuned] == [3, 3]


def test_this_gpu_comes_first(path, monkeypatch):
    write(path, entry(3, THIN), entry(5, THIN, gpu="H200"))
    for present, wanted in (("H100", 3), ("H200", 5), (None, 5)):
        monkeypatch.setattr(lookup, "gpu_name", lambda present=present: present)
        assert panel(path, THIN) == wanted


def test_pins_win_over_the_file(path):
    write(path, entry(3, THIN), entry(5, THIN, pinned={"tile_m": 64}))
    assert panel(path, THIN) == 3
    assert panel(path, THIN, schedule={"tile_m": 64}) == 5
    with pytest.warns(UserWarning, match="has tile_m=64, which is pinned to 128"):
        assert panel(path, THIN, schedule={"tile_m": 128}) not in (3, 5)


def test_batch_invariant_variants_share_one_entry(path):
    write(path, entry(3, THIN, batch_invariant=True), entry(5, DEEP, batch_invariant=True), entry(7, THIN))
    calls = [(THIN,), (DEEP,), (WIDE, B_TRANSPOSED)]
    assert {panel(path, *each, batch_invariant=True) for each in calls} == {5}
    assert {panel(path, *each, shapes=[THIN], batch_invariant=True) for each in calls} == {3}


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"name": "other"}, "has no entry for it$"),
        ({"program": PLAIN.read_text().replace("bf16", "f16")}, "is for a different program"),
        ({"program": "?"}, "is for a different program"),
        ({"fast_math": True}, "has fast_math=True"),
        ({"arch": "sm_100a"}, "has arch=sm_100a"),
        ({"pinned": {"row_reduce": "split"}}, "has row_reduce=split"),
        ({"schedule": SCHEDULE | {"colour": 1}}, "is ignored: this fgc has no schedule field 'colour'"),
        ({"schedule": SCHEDULE | {"stages": True}}, "is ignored: stages must be"),
        ({"schedule": SCHEDULE | {"stages": 16}}, "is ignored: no schedule has"),
        ({"schedules": [SCHEDULE, SCHEDULE]}, "one schedule for each GEMM"),
        ({"shapes": [{"M": 16}]}, "a shape lacks a size"),
        ({"shapes": [THIN | {"Q": 1}]}, "no size named Q"),
    ],
)
def test_an_entry_that_does_not_apply_warns(path, fields, warning):
    write(path, entry(7, THIN, **fields))
    with pytest.warns(UserWarning, match=warning):
        assert panel(path, THIN) != 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIRST_RELEASE[:200], "is damaged, or is something else"),
        ("[" * 100_000, "is damaged, or is something else"),
        ('{"format": "fgc-kernel"}', "is not a tuning file"),
        (
            FIRST_RELEASE.replace('"version": 1', '"version": 2'),
            "version 2, and this fgc reads 1: upgrade fgc",
        ),
        (FIRST_RELEASE.replace('"version": 1', '"version": true'), "needs a version"),
        (FIRST_RELEASE.replace('"flipped": 0', '"flipped": -1'), "entry 0 has no valid 'flipped'"),
        (FIRST_RELEASE.replace('"gpu"', '"cpu"'), "entry 0 has no valid 'gpu'"),
        (FIRST_RELEASE.replace('"M": 16', '"M": "16"'), "not a positive integer"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_and_left_alone(path, text, message):
    path.write_text(text)
    for options in ({}, {"tune": True}, {"tune": True, "shapes": [THIN]}):
        with pytest.raises(CompileError, match=message):
            compile(MODULE, tuning=path, **options)
    with pytest.raises(CompileError, match=message):
        write(path, entry(3, THIN))
    assert (path.read_text(), list(path.parent.iterdir())) == (text, [path])


def test_a_missing_file_is_an_error(path):
    with pytest.raises(CompileError, match="cannot read the tuning file"):
        compile(MODULE, tuning=path)


def test_adding_replaces_only_the_same_search(path):
    path.write_text(FIRST_RELEASE.replace('"pinned"', '"later": [1], "pinned"'))
    link = path.with_name("link.json")
    link.symlink_to(path)
    write(link, entry(2, THIN), entry(3, WIDE), entry(4, THIN, gpu="H200"), entry(5, THIN, WIDE))
    entries = json.loads(path.read_text())["entries"]
    assert [each["schedules"][0]["panel"] for each in entries] == [7, 4, 5]
    assert entries[0]["later"] == [1]


def test_concurrent_writers_lose_nothing(path):
    entries = [entry(1, THIN | {"N": 8 * i}) for i in range(1, 33)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: write(path, each), entries))
    assert sorted(file.read(path), key=lambda each: each.shapes[0]["N"]) == entries


def test_the_commands_take_a_file(path, tmp_path, monkeypatch, capsys):
    timing.install(
        monkeypatch, tmp_path / "cache", lambda schedule: timing.cubin("panel", schedule["raster_swizzle"])
    )
    monkeypatch.setattr("fgc.runtime.device.device_count", lambda: 0)
    path.write_text(FIRST_RELEASE)
    given = [str(PLAIN), "--tuning", str(path)]
    assert main(["explain", *given, "--shape", "M=12,N=4096,K=4096"]) == 0
    assert "64x96 cooperative" in capsys.readouterr().out
    assert main(["run", *given, "--shape", "M=8,N=8,K=8"]) == 0
    assert main(["build", *given, "-o", str(tmp_path / "kernel")]) == 0
    tuned = {each.name for each in (tmp_path / "kernel").iterdir() if b"kernel_panel_7" in each.read_bytes()}
    assert tuned == {"variant-1-sm_90a.so", "libfgc_plain.so"}
    assert not capsys.readouterr().err
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["explain", *given, "--fast-math"]) == 0
    assert capsys.readouterr().err.startswith("warning: @plain: it is built untuned")


@pytest.mark.parametrize(
    ("name", "sizes", "schedules"),
    [
        ("lora", DEEP | {"R": 16}, [SCHEDULE] * 3),
        ("lora", DEEP | {"R": 16}, [SCHEDULE] * 2),
        ("norm_linear", THIN, [SCHEDULE]),
    ],
    ids=["three GEMMs", "summed", "split-K after a norm"],
)
def test_an_entry_keeps_the_kernels_that_it_was_tuned_on(path, name, sizes, schedules):
    module = parse(PLAIN.with_stem(name))
    fields = {"name": name, "program": Program(module).text, "fast_math": True, "schedules": schedules}
    write(path, entry(7, sizes, **fields))
    variants = variants_of(module, [], tuning=path, fast_math=True)
    gemms = variants.program.lower(variants.for_contiguous(sizes)).gemms
    assert [gemm.attr("schedule")["tile_n"] for gemm in gemms] == [96] * len(schedules)

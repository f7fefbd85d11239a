"""The benchmarks compute what the examples do, and their check can fail."""

import dataclasses
import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import operands  # noqa: E402
from candidates import PEERS, candidates  # noqa: E402
from cliffs import argument  # noqa: E402
from fgc.compiler import interpret, parse  # noqa: E402
from fgc.compiler.inputs import recipes  # noqa: E402
from fgc.compiler.storage import from_storage  # noqa: E402
from fgc.compiler.syntax.parser import epi_function  # noqa: E402
from fgc.dialects.core.types import type_of  # noqa: E402
from fgc.dialects.reference.types import DTYPES  # noqa: E402
from fgc.frontends.torch.ops import to_numpy  # noqa: E402
from layers import PROGRAMS, random_layers  # noqa: E402
from model_check import random_shapes  # noqa: E402
from report import suite_tables  # noqa: E402
from workloads import ROWS  # noqa: E402


@pytest.mark.parametrize(
    "row", {row.program: row for row in ROWS.values()}.values(), ids=lambda row: row.program
)
def test_the_reference_is_the_example(row):
    row = dataclasses.replace(row, m=48, n=512, k=128)
    workload, args = row.workload, row.arguments("cpu")
    dtypes = {f"torch.{each.name}": each for each in DTYPES.values()}
    arrays = [arg.float().numpy().astype(dtypes[str(arg.dtype)]) for arg in args]
    interpreted = interpret(parse(row.path), *arrays)
    results = [
        torch.tensor(each.astype(np.float32)).to(getattr(torch, each.dtype.name))
        for each in (interpreted if isinstance(interpreted, tuple) else [interpreted])
    ]
    reference = workload.reference(args)
    assert workload.fault(results, reference) is None
    if args[0].itemsize > 1:
        assert workload.fault(workload.eager(*args), reference) is None
    assert "are wrong" in workload.fault([results[0].roll(1, 0), *results[1:]], reference)
    results[-1].view(-1)[-1] = torch.nan
    assert workload.fault(results, reference).startswith("1 of ")


def test_both_row_forms_and_pinned_schedules_are_candidates():
    names = [
        each.name for each in candidates(ROWS["softmax-1024"], PEERS, [{"tile_m": 64}], exact=True, evt=True)
    ]
    pinned = [f"fgc fast {each}" for each in ("row_reduce=cluster", "row_reduce=split", "tile_m=64")]
    assert names == ["fgc fast", "fgc", *pinned, "bare", "compiled", "autotuned"]


def test_tuned_candidates_take_part_only_where_they_are_tuned(tmp_path):
    def names(**tuned):
        return [each.name for each in candidates(ROWS["rope"], PEERS[-2:], [], False, False, **tuned)]

    (tmp_path / "empty.json").touch()
    assert names(tuning=tmp_path / "empty.json") == names(tuning=tmp_path / "none") == ["fgc fast", "quack"]
    assert names(quack_config={"tile_n": 128}) == ["fgc fast", "quack", "quack-tuned"]


def test_random_shapes_follow_their_seed():
    first, again, other = (list(itertools.islice(random_shapes(seed), 30)) for seed in (0, 0, 1))
    assert first == again
    assert not any(sizes in other for sizes in first)
    assert all(sizes["N"] % 256 == 0 and sizes["M"] >= 16 for sizes in first)


def test_the_sweep_has_every_form_and_its_programs_compute_what_the_peers_do():
    layers = list(itertools.islice(random_layers(0), 120))
    assert (
        layers
        == list(itertools.islice(random_layers(0), 120))
        != list(itertools.islice(random_layers(1), 120))
    )
    assert {each.program for each in layers} == set(PROGRAMS)
    for program, text in PROGRAMS.items():
        layer = dataclasses.replace(
            next(each for each in layers if each.program == program), m=48, n=32, k=16
        )
        args = layer.arguments("cpu")
        arrays = [each.float().numpy().astype(str(each.dtype).removeprefix("torch.")) for each in args]
        ours = torch.tensor(interpret(parse(text), *arrays).astype(np.float32))
        # PyTorch has no addmm from bf16 to f32 on the CPU.
        peer = args[2] + args[0].T.float() @ args[1].float() if program == "wgrad" else None
        torch.testing.assert_close(
            ours,
            (layer.peer(args, layer.output(args))() if peer is None else peer).float(),
            rtol=0.02,
            atol=0.02,
        )


def test_the_score_is_over_peers_that_give_every_result():
    times = {"fgc fast": 10, "fgc fast stages=2": 20, "bare": 5, "compiled": 30, "autotuned": 20}
    row = {"sizes": {"M": 1, "N": 2, "K": 3}, "microseconds": times, "faults": {"quack": "refuses"}}
    table = suite_tables({name: row | {"program": name} for name in ("rope", "plain")}, PEERS)
    assert "| rope | 1x2x3 | 10.0 |  |  | 5.0 |  | 30.0 | 20.0 |  | fails |  |  | 2.000 | 2.000 |" in table
    assert "| fails |  |  | 2.000 | 0.500 |" in table
    assert "| rope | stages=2 | 20.0 |  | 1.000 | 1.000 |" in table
    assert "- rope, quack: refuses" in table


@pytest.mark.parametrize("name", ["qkv-decode", "int4-gate_up-1", "mxfp4-up-1", "mxfp4-down-1"])
def test_the_rows_for_operands_have_arguments_that_suit_their_programs(name):
    row = operands.ROWS[name]
    function = epi_function(parse(row.text), None)
    sizes = {name: 3 if name in "MG" else 256 for name in row.sizes}
    args = [argument(recipe, "cpu") for recipe in recipes(function, sizes)]
    arrays = [
        from_storage(to_numpy(x), type_of(held).element)
        for x, held in zip(args, function.body.args, strict=True)
    ]
    results = interpret(parse(row.text), *arrays)
    if name == "qkv-decode":
        for found, wanted in zip([operands.qkv(*args), *args[-2:]], results, strict=True):
            np.testing.assert_allclose(found.float(), wanted.astype(np.float32), rtol=0.03, atol=0.06)
    else:
        assert results.shape == (3, 256 if "down" in name else 128)
        assert args[2].shape[-1] == (2 if "int4" in name else 8)


def test_a_prefix_of_the_rows_for_operands_takes_whole_numbers():
    assert operands.rows_for(["int4-o-1", "qkv"]) == ["qkv", "qkv-decode", "int4-o-1"]
    assert operands.rows_for([]) == list(operands.ROWS)

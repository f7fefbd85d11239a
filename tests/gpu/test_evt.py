"""The EVT backend on programs that between them use each of its nodes.

FGC_TEST_BACKEND=evt runs the other GPU tests on it too.
"""

import pytest
from corners import PROGRAMS
from geometries import CASES, case
from harness import ALIGNED, Program, both_programs, mnk

GEOMETRIES = [
    "12 columns",
    "24x48 blocks",
    "groups of groups",
    "bounded columns",
    "4 parts in runs of 2, K x N",
    "q, k and v, with half of each head rotated",
    "stacked halves of an odd width, N-major",
]


@both_programs
def test_the_backends_agree(program):
    evt, cutedsl = program.variant(backend="evt"), program.variant(backend="cutedsl")
    for sizes in [
        ALIGNED,
        mnk(131, 77, 45),
        mnk(1, 1, 1),
        mnk(136, 136, 0),
        mnk(0, 8, 8),
        mnk(3000, 1000, 8),
    ]:
        _, ours = evt.run(sizes, dyadic=True, twice=True)
        _, theirs = cutedsl.run(sizes, dyadic=True)
        assert ours[0].tobytes() == theirs[0].tobytes()
    for layout in ("window", "off by one", "transposed"):
        evt.run(ALIGNED, inputs=layout, outputs=layout)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry(name):
    text, sizes, _ = CASES[name]
    Program(text, backend="evt").run(sizes, twice=True)


def test_an_interleaved_table():
    text = case(
        """%g = reshape %acc : tensor<M x N/128 x 64 x 2 x f32>; %a, %b = split %g {axis = 3};
        %c, %s = split %table {axis = 3}; %p = mul %a, %c; %q = mul %b, %s;
        %y = concat %q, %p {axis = 3}; return %y""",
        arguments=", %table: tensor<M x 1 x 64 x 2 x bf16>",
    ).text
    program = Program(text, backend="evt")
    for sizes in (mnk(1, 128, 8), mnk(389, 384, 72), mnk(3000, 2560, 136)):
        program.run(sizes, twice=True)


@pytest.mark.parametrize("name", ["f32", "i32", "i64", "widening", "casts in pairs"])
def test_corners(name):
    text, args = PROGRAMS[name]
    program = Program(text, backend="evt")
    program.check(args, program.kernel(*program.tensors(args)))

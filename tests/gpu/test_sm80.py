"""The SM80 mainloop's own schedules and formats, and the ways to take tensors that TMA cannot."""

import warnings

import microscaled
import numpy as np
import pytest
from fgc.runtime import SlowPathWarning
from harness import (
    ALIGNED,
    DEVICE,
    FUSED,
    LAYOUTS,
    POINTWISE,
    Guarded,
    Program,
    both_programs,
    default_backend_only,
    extra_bytes,
    hopper_only,
    mnk,
    torch,
)
from test_schedules import MAJORS, addmm, check_many_tiles, describe
from under_test import GPU, runnable

pytestmark = default_backend_only
SM80 = {"mainloop": "mma_sync"}
FIELDS = ("tile_m", "tile_n", "warps_m", "warps_n", "stage_depth", "stages")
SCHEDULES = [
    dict(zip(FIELDS, values, strict=True))
    for values in [
        (128, 256, 2, 4, 64, 3),
        (256, 64, 4, 1, 128, 2),
        (128, 128, 2, 2, 128, 2),
        (192, 96, 3, 2, 64, 4),
        (64, 160, 4, 1, 128, 3),
        (16, 128, 1, 4, 128, 4),
        (32, 32, 2, 1, 64, 8),
    ]
]


@pytest.mark.parametrize(
    ("schedule", "majors"),
    [(each, MAJORS[(i + turn) % 4]) for i, each in enumerate(SCHEDULES) for turn in (0, 3 - i % 2 * 2)],
    ids=describe,
)
def test_schedules_and_operand_majors(schedule, majors):
    program = addmm(majors, schedule)
    for sizes in [(8, 8, 8), (264, 392, 136), (129, 520, 1), (136, 136, 0), (131, 77, 333)]:
        program.run(mnk(*sizes), dyadic=True)
    program.run(mnk(131, 77, 333), dyadic=True, inputs="window", outputs="window")
    check_many_tiles(program, majors, torch.bfloat16)
    check_many_tiles(program, majors, torch.bfloat16, 4099, 2051, 333)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=describe)
def test_reductions_and_contraction_under_each_schedule(schedule):
    width = schedule["tile_n"] + -schedule["tile_n"] % (32 * schedule["warps_n"])
    program = FUSED.variant(schedule=schedule | {"tile_n": width})
    for sizes in [(131, 77, 45), (392, 520, 136), (20000, 72, 8)]:
        program.run(mnk(*sizes), twice=True)


@both_programs
def test_no_layout_is_copied(program):
    program = program.variant(schedule=SM80)
    args = program.inputs(sizes := mnk(131, 77, 1953))
    tensors = program.tensors(args)
    least = extra_bytes(lambda: program.kernel(*tensors))
    assert least < args[0].nbytes // 16
    for layout in (name for name in LAYOUTS if not name.startswith("repeated")):
        held = [Guarded(each.shape, each.dtype, layout, each).tensor for each in args[:-1]]
        outputs = program.outputs(sizes, layout)
        with warnings.catch_warnings():
            warnings.simplefilter("error", SlowPathWarning)
            out = [each.tensor for each in outputs]
            assert extra_bytes(lambda: program.kernel(*held, args[-1], out=out)) == least  # noqa: B023
        program.check(args, [each.read() for each in outputs])


@pytest.mark.parametrize("layout", ["contiguous", "window", "transposed"])
def test_axes_that_do_not_collapse(layout):
    """The batch becomes more rows and the heads more of K, though the strides do not agree."""
    text = """epi.func @f(%x: tensor<B x S x H x 24 x bf16>, %w: tensor<N x 24*H x bf16>,
                          %r: tensor<B x S x N x f32>) {
      %flat = epi.reshape %x : tensor<B x S x 24*H x bf16>
      %wt = epi.transpose %w
      %acc = epi.matmul %flat, %wt
      %y = epi.add %acc, %r
      epi.return %y
    }"""
    program = Program(text, schedule=SM80)
    for batch, rows, heads in [(3, 50, 7), (1, 50, 7), (70, 1, 1)]:
        program.run({"B": batch, "S": rows, "H": heads, "N": 136}, inputs=layout, outputs=layout)


@hopper_only
@both_programs
@pytest.mark.parametrize("pingpong", [True, False])
def test_unaligned_inputs_and_outputs_move_beside_tma_loads(program, pingpong):
    program = program.variant(jit=True, schedule={"pingpong": pingpong, "tile_m": 128})
    for sizes in [(131, 77, 48), (264, 50257, 16), (9000, 1001, 136)]:
        tensors = program.tensors(args := program.inputs(mnk(*sizes)))
        with warnings.catch_warnings():
            warnings.simplefilter("error", SlowPathWarning)
            program.kernel(*tensors)
        program.run(mnk(*sizes), twice=True, given=dict(enumerate(args)))
    for layout in ("odd window", "every other", "transposed"):
        program.run(ALIGNED, outputs=layout)


@hopper_only
@pytest.mark.parametrize(("m", "copies"), [(8, False), (4096, True)])
def test_unaligned_weights_are_copied_only_where_that_pays(m, copies, n=8192, k=1953):
    kernel = Program.example("plain", shapes=[mnk(m, n, k)]).kernel
    x, w = (torch.randint(-2, 3, (rows, k), device=DEVICE).bfloat16() for rows in (m, n))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", SlowPathWarning)
        assert torch.equal(kernel(x, w), (x.double() @ w.double().T).bfloat16())
    assert bool(seen) == copies


@pytest.mark.parametrize("name", microscaled.PROGRAMS)
def test_microscaled_operands(name):
    program = Program(microscaled.PROGRAMS[name])
    names = {each for argument in program.function.body.args for d in argument.type.shape for each in d.names}
    sizes = {each: microscaled.SIZES[each] for each in names}
    program.run(sizes, twice=True)
    program.run(sizes | {"M": 390, "N": 528, "K": 704}, seed=1)
    program.run(sizes, inputs="off by one")
    if "quantised" not in name:
        program.run(sizes | {"K": 46}, inputs="transposed")


@pytest.mark.parametrize("form", microscaled.FORMS)
@pytest.mark.parametrize("k", [64, 62])
def test_every_code_widens_exactly(form, k):
    """Each row of x has one code, times a scale of its own, and w picks out the first."""
    program = Program(microscaled.linear(form, "plain"))
    x, w, sx, sw = program.inputs(mnk(256, 16, k))
    x[...], w[...], sw[...] = 0, 0, 1
    x[:, 0] = (np.arange(256) % (16 if "fp4" in form else 256)).astype(np.uint8).view(x.dtype)
    w[:, 0], sx[:, 0] = (
        1,
        np.arange(256).astype(np.uint8).view(sx.dtype)[::-1] if form == "nvfp4" else 2.0**-9,
    )
    program.run(mnk(256, 16, k), given=dict(enumerate([x, w, sx, sw])))


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
@pytest.mark.parametrize(
    "name", ["fp8_rowwise", "fp8_block", "moe_fp8_bias", "int8_zero_point", "swiglu_quant", "dswiglu"]
)
def test_code_for_older_gpus(arch, name):
    if int(arch.removeprefix("sm_")) > GPU:
        pytest.skip(f"{arch} code cannot run on this GPU")
    program = Program.example(name, arch=runnable(arch, GPU))
    for sizes in [(392, 768, 400), (131, 256, 45)]:
        program.run(mnk(*sizes) | ({"G": 3} if "moe" in name else {}))


def test_a_pinned_mainloop_agrees_with_the_default():
    _, pinned = POINTWISE.variant(schedule=SM80).run(ALIGNED, dyadic=True)
    _, default = POINTWISE.run(ALIGNED, dyadic=True)
    assert [each.tobytes() for each in pinned] == [each.tobytes() for each in default]

"""What a compiled program promises at a call: sizes, values, layouts and refusals."""

import warnings

import numpy as np
import pytest
from fgc.runtime import SlowPathWarning
from harness import (
    ALIGNED,
    COPIES,
    FUSED,
    LAYOUTS,
    POINTWISE,
    Guarded,
    Program,
    both_programs,
    extra_bytes,
    mnk,
    torch,
)

MATMUL = """
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x f32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
"""


@both_programs
def test_square_problems_take_each_vector_along_its_own_axis(program):
    for size in (8, 128, 200):
        program.run(mnk(size, size, size), dyadic=True)


@both_programs
@pytest.mark.parametrize(
    "sizes",
    [
        [(1, 1, 1), (1, 256, 64), (256, 1, 64), (256, 256, 1)],
        [(63, 65, 63), (127, 129, 65), (128, 128, 64), (129, 127, 128)],
        [(191, 193, 72), (193, 191, 8), (255, 257, 24), (257, 255, 200)],
        [(576, 576, 576), (1953, 72, 40), (72, 1953, 40), (72, 40, 1953)],
        [(50257, 8, 16), (8, 50257, 16), (9, 16, 50257)],
    ],
    ids=["one", "near 128", "near 256", "medium", "50257"],
)
def test_any_size(program, sizes):
    for each in sizes:
        program.run(mnk(*each))


@pytest.mark.parametrize(
    "value",
    [
        "%v = epi.exp %acc",
        "%far = epi.sub %b, 20.0\n %v = epi.add %acc, %far",
        "%unit = epi.div %acc, 30.0\n %soft = epi.tanh %unit\n %v = epi.mul %soft, 30.0",
    ],
    ids=["exp", "bias", "softcap"],
)
def test_lanes_outside_the_tensor_stay_out_of_reductions(value):
    program = Program(f"""{MATMUL} {value}
      %sum = epi.reduce %v {{kind = "sum", axes = [1]}}
      %lse = epi.reduce %v {{kind = "logsumexp", axes = [1]}}
      %top = epi.reduce %v {{kind = "argmax", axes = [1]}}
      %mean = epi.reduce %v {{kind = "mean", axes = [0]}}
      %max = epi.reduce %v {{kind = "max", axes = [0, 1]}}
      epi.return %sum, %lse, %top, %mean, %max
    }}""")
    for sizes in [(1, 1, 8), (3, 5, 8), (129, 257, 72), (300, 1001, 16)]:
        program.run(mnk(*sizes), twice=True)
    for sizes in [(0, 9, 8), (9, 0, 8), (0, 0, 0), (9, 9, 0)]:
        program.run(mnk(*sizes))


@both_programs
@pytest.mark.parametrize("sizes", [(0, 72, 64), (72, 0, 64), (0, 0, 0), (136, 264, 0)])
def test_empty_sizes(program, sizes):
    program.run(mnk(*sizes))
    args = program.inputs(mnk(*sizes))
    tensors = program.tensors(args)
    assert any(tensor.data_ptr() == 0 for tensor in tensors[:2])
    program.check(args, program.kernel(*tensors))


@both_programs
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "contiguous"])
def test_layouts(program, layout):
    for sizes in (ALIGNED, mnk(131, 77, 45)):
        program.run(sizes, inputs=layout)
        if not layout.startswith("repeated"):
            program.run(sizes, outputs=layout)


@both_programs
def test_only_a_slow_path_warns_and_only_once(program):
    program = program.variant()
    tensors = program.tensors(args := program.inputs(ALIGNED))
    layouts = ("window", "off by one", "off by one")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", SlowPathWarning)
        for layout in layouts:
            x = Guarded(args[0].shape, args[0].dtype, layout, args[0])
            program.check(args, program.kernel(x.tensor, *tensors[1:]))
    messages = [str(each.message) for each in seen if each.category is SlowPathWarning]
    assert ["argument 0 (%x)" in message for message in messages] == [True] * COPIES


@pytest.mark.parametrize("name", ["bias_gelu", "wgrad", "swiglu", "dswiglu"])
def test_aligned_operands_need_no_memory_beyond_the_outputs(name):
    program = Program.example(name)
    tensors = program.tensors(program.inputs(mnk(520, 512, 264)))
    assert extra_bytes(lambda: program.kernel(*tensors)) == 0


@pytest.mark.parametrize(
    "rest",
    [
        "epi.return %acc, %acc, %joined, %joined, %b",
        """%total = epi.reduce %joined {kind = "sum", axes = [1]}
           %unused = epi.reduce %acc {kind = "max", axes = [0]}
           %low, %high = epi.split %joined {axis = 1}
           epi.return %total, %total, %high, %acc""",
    ],
    ids=["pointwise", "fused"],
)
def test_shared_dead_and_repeated_values(rest):
    program = Program(f"""{MATMUL}
      %twice = epi.add %acc, %acc
      %left = epi.relu %twice
      %right = epi.mul %twice, %b
      %dead = epi.exp %left
      %joined = epi.sub %left, %right
      {rest}
    }}""")
    program.run(mnk(130, 272, 72), dyadic=True)


@pytest.mark.parametrize("reduced", [False, True])
def test_names_never_become_code(reduced):
    last = 'epi.reduce %import {kind = "sum", axes = [1]}' if reduced else "epi.neg %import"
    program = Program(f"""
    epi.func @class(%int: tensor<NULL x EOF x f16>, %acc: tensor<EOF x E x f16>, %w_1: tensor<E x f32>,
                    %w: tensor<NULL x 1 x f32>, %self: f32) {{  // */ "); exit(1)
      %kernel = epi.matmul %int, %acc
      %def = epi.add %kernel, %w_1
      %w_2 = epi.mul %def, %w
      %import = epi.mul %w_2, %self
      %return = {last}
      epi.return %return
    }}""")
    program.run({"NULL": 70, "EOF": 40, "E": 136})


@both_programs
@pytest.mark.parametrize("layout", ["contiguous", "odd window"])
@pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
def test_an_output_may_be_its_input(program, layout):
    tensors = program.tensors(args := program.inputs(mnk(1032, 776, 72)))
    r = Guarded(args[2].shape, args[2].dtype, layout, args[2])
    tensors[2] = r.tensor
    _, *others = program.kernel(*tensors, out=[r.tensor] + [None] * (len(program.result_types) - 1))
    program.check(args, [r.read(), *others])


@both_programs
def test_any_other_overlap_is_refused(program):
    x, w, r, *rest = program.tensors(args := program.inputs(mnk(64, 64, 64)))
    others = [None] * (len(program.result_types) - 1)
    for out in (x, r.T):
        with pytest.raises(ValueError, match=r"result 0 needs memory of its own.* overlaps argument"):
            program.kernel(x, w, r, *rest, out=[out, *others])
    halves = torch.cat([r, r], dim=1)
    program.check(args, program.kernel(x, w, halves[:, :64], *rest, out=[halves[:, 64:], *others]))


@both_programs
def test_one_kernel_follows_changes_of_size_stride_and_alignment(program):
    program = program.variant(jit=True)
    for sizes in [(16, 520, 264), (264, 520, 264), (1664, 1544, 8), (12800, 8, 2056), (16, 520, 264)]:
        program.run(mnk(*sizes))
    for layout in ("transposed", "off by one", "window", "transposed", "contiguous"):
        program.run(ALIGNED, inputs=layout)


@pytest.mark.parametrize(
    ("program", "old", "new"),
    [(POINTWISE, "bf16", "f16"), (POINTWISE, "0.5", "0.51"), (FUSED, "bf16", "f16"), (FUSED, "0.5", "0.75")],
    ids=["pointwise dtype", "pointwise constant", "fused dtype", "fused constant"],
)
def test_a_changed_program_is_not_taken_from_the_cache(program, old, new):
    program.run(ALIGNED)
    Program(program.text.replace(old, new)).run(ALIGNED)


@both_programs
def test_wrong_arguments_are_named_before_any_launch(program):
    x, w, r, b, c, alpha = program.tensors(program.inputs(ALIGNED))
    outputs = program.outputs(ALIGNED)
    for kind, message, args in [
        (TypeError, "needs 6 arguments .* got 5", (x, w, r, b, c)),
        (TypeError, r"\(%b\) needs tensor<N x bf16>, got elements of f32", (x, w, r, b.float(), c, alpha)),
        (ValueError, r"\(%c\) needs rank 2 .* got rank 1", (x, w, r, b, c[:, 0], alpha)),
        (
            ValueError,
            r"\(%w\) needs a tensor on a CUDA device, got one on the CPU",
            (x, w.cpu(), r, b, c, alpha),
        ),
        (ValueError, r"\(%w\) needs K = 136 along axis 1.* got 8", (x, w[:, :8], r, b, c, alpha)),
        (TypeError, r"\(%alpha\) needs a number", (x, w, r, b, c, c[0, 0])),
        (ValueError, r"\(%x\) needs torch.no_grad", (x.clone().requires_grad_(), w, r, b, c, alpha)),
    ]:
        with pytest.raises(kind, match=message):
            program.kernel(*args, out=[output.tensor for output in outputs])
    assert all(output.unchanged() for output in outputs)


def test_nan_and_infinity_reach_the_results():
    args = FUSED.inputs(ALIGNED)
    args[0][3, 5], args[0][200, 0], args[2][7, 9] = np.nan, np.inf, -np.inf
    FUSED.check(args, FUSED.kernel(*FUSED.tensors(args)))

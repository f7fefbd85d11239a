"""The device code of gathers, sums, joined GEMMs and scatters, in the emulator."""

import numpy as np
import pytest
from emulator import Emulated, on_device
from end_cases import CASES, RANGES
from fgc.compiler import interpret, parse
from fgc.dialects import tile
from fused_ends import awkward_inputs, fused, random_ends
from test_sums_of_sizes import function


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    case = CASES[name]
    program, sizes = parse(case.text), case.all_sizes
    emulated = Emulated(fused(case.text), multiprocessors=8, schedule=case.schedule, shapes=[sizes])
    emulated.checked(awkward_inputs(program, sizes, seed=1), program, padding=case.padding)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_give_the_same_bits_twice(seed):
    text, sizes, fast_math = random_ends(seed, most=40)
    emulated = Emulated(
        fused(text, fast_math=fast_math), multiprocessors=8, fast_math=fast_math, shapes=[sizes]
    )
    args = awkward_inputs(program := parse(text), sizes, seed)
    first, second = ([x.tobytes() for x in emulated.checked(args, program, seed=order)] for order in range(2))
    assert first == second


def test_a_scatter_in_place_writes_only_its_rows():
    program, sizes = parse(RANGES), {"M": 5, "N": 40, "K": 16, "R": 8, "S": 30}
    args = awkward_inputs(program, sizes, seed=0)
    args[3][:] = [7, -1, 29, 30, 0]
    *tensors, cache = map(on_device, args)
    emulated = Emulated(fused(RANGES), schedule={"tile_m": 64, "tile_n": 32})
    emulated(*tensors, cache, out=[None, cache], allowed=[cache[row] for row in (7, 29, 0)])
    np.testing.assert_allclose(cache, interpret(program, *args)[1], atol=1e-5)


@pytest.mark.parametrize(("element", "dtype"), [("f32", np.float32), ("i64", np.int64)])
def test_a_scatter_add_adds_in_the_order_of_the_index(element, dtype):
    arguments = f"%d: tensor<S x 3 x {element}>, %i: tensor<B x M x i32>, %r: tensor<B x M x 3 x {element}>"
    module = parse(function('%y = epi.scatter %d, %i, %r {combine = "add"}; epi.return %y', arguments))
    rng = np.random.default_rng(0)
    index = rng.choice([-1, 0, 5, 5, 1029, 1030], (2, 150)).astype(np.int32)
    destination, rows = (rng.normal(0, 1e6, shape).astype(dtype) for shape in ((1030, 3), (2, 150, 3)))
    tensor = on_device(destination, transposed=True)
    touched = [tensor[row, column : column + 1] for row in (0, 5, 1029) for column in range(3)]
    Emulated(module)(tensor, on_device(index), on_device(rows), out=[tensor], allowed=touched)
    for row, values in zip(index.ravel(), rows.reshape(-1, 3), strict=True):
        if 0 <= row < len(destination):
            destination[row] += values
    np.testing.assert_array_equal(tensor, destination)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("fp8 sum")])
def test_fp8_terms_share_one_kernel_that_reads_their_scales_in_place(name):
    (kernel,) = fused(CASES[name].text).ops.first.kernels
    assert all(each.scales for each in kernel.all(tile.TermOp)) and kernel.all(tile.AddendOp)

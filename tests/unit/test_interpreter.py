import numpy as np
import pytest
from fgc.compiler import interpret, parse
from fgc.compiler.check import check
from fgc.dialects.core.types import Element
from fgc.dialects.reference.types import DTYPES

inf, nan = np.inf, np.nan
I32_MIN, I32_MAX = -(2**31), 2**31 - 1


def run(op, *operands):
    """Runs one op on `(element, values)` operands, which it calls %a, %b, ..., and has the checker agree."""
    arrays = [np.array(values).astype(DTYPES[Element[element]]) for element, values in operands]
    types = [
        " x ".join([*map(str, array.shape), element])
        for array, (element, _) in zip(arrays, operands, strict=True)
    ]
    arguments = ", ".join(f"%{name}: tensor<{each}>" for name, each in zip("abcde", types, strict=False))
    module = parse(f"epi.func @f({arguments}) {{\n%y = epi.{op}\nepi.return %y\n}}")
    result = interpret(module, *arrays)
    check(module, arrays, result)
    return result.astype(np.float64) if result.dtype.kind not in "iub" else result


@pytest.mark.parametrize(
    ("op", "element", "operands", "expected"),
    [
        ("div %a, %b", "i32", ([7, -7, 7, I32_MIN], [2, 2, 0, -1]), [3, -3, 0, I32_MIN]),
        ("rem %a, %b", "i32", ([7, -7, 7, I32_MIN], [-2, 2, 0, -1]), [1, -1, 0, 0]),
        ("add %a, 1", "i32", ([I32_MAX],), [I32_MIN]),
        ("mul %a, %a", "i8", ([-128],), [16384]),
        ("shl %a, %b", "i32", ([1, 1, 1], [31, 32, -1]), [I32_MIN, 0, 1]),
        ("shr %a, %b", "i32", ([-8, -8, 8], [1, 99, 99]), [-4, -1, 0]),
        ("not %a", "i1", ([True, False],), [False, True]),
        ("not %a", "ui8", ([0],), [-1]),
        ("round %a", "f32", ([0.5, 1.5, -2.5],), [0, 2, -2]),
        ("rem %a, 2", "f32", ([-5.5, inf],), [-1.5, nan]),
        ("relu %a", "bf16", ([nan, -1, 2],), [nan, 0, 2]),
        ("min %a, %b", "f32", ([nan, 1], [1, nan]), [nan, nan]),
        ("clamp %a, -1, 1", "f16", ([nan, -3, 3],), [nan, -1, 1]),
        ("mul %a, 0", "f32", ([nan, inf],), [nan, nan]),
        ('cmp %a, %a {pred = "ne"}', "f32", ([nan, 1],), [True, False]),
        ("silu %a", "f32", ([-inf, 0, inf],), [nan, 0, inf]),
        ("gelu %a", "f32", ([-inf, 1],), [nan, np.float32(0.8413447460685429)]),
        ('gelu %a {approximate = "tanh"}', "f32", ([1],), [np.float32(0.8411919906082768)]),
        ("softplus %a", "f32", ([-inf, 0, 200],), [0, np.float32(0.6931471805599453), 200]),
        ("cast %a {to = bf16}", "f32", ([257, 259, 3.4e38],), [256, 260, inf]),
        ("cast %a {to = f8E4M3FN}", "f32", ([500, -inf, nan, 17],), [448, -448, nan, 16]),
        ("cast %a {to = f8E5M2}", "f32", ([inf, nan],), [57344, nan]),
        ("cast %a {to = f4E2M1FN}", "f32", ([nan, inf, 2.5, 0.25],), [0, 6, 2, 0]),
        ("cast %a {to = i8}", "f32", ([2.5, -inf, nan, 200],), [2, -128, 0, 127]),
        ("cast %a {to = i64}", "f32", ([inf, -1e30],), [2**63 - 1, -(2**63)]),
        ("cast %a {to = ui8}", "i32", ([-1, 256],), [0, 255]),
        ("cast %a {to = i1}", "f32", ([-1, 0.5, 0.6, 9, nan],), [0, 0, 1, 1, 0]),
        (
            'cast %a {to = f8E8M0FNU, round = "up"}',
            "f32",
            ([3, 4, 0, inf, nan],),
            [4, 4, 2.0**-127, 2.0**127, nan],
        ),
        ('cast %a {to = f8E8M0FNU, round = "down"}', "f32", ([3, -1],), [2, 2.0**-127]),
        ("bitcast %a {to = i32}", "f32", ([1, -0.0],), [0x3F800000, I32_MIN]),
        ('reduce %a {kind = "sum", axes = [0]}', "f32", ([2**24, 1, 1],), [2**24 + 2]),
        ('reduce %a {kind = "sum", axes = [0]}', "i32", ([I32_MAX, 1],), [I32_MIN]),
        ('reduce %a {kind = "mean", axes = [0]}', "i8", ([1, 2],), [1.5]),
        ('reduce %a {kind = "max", axes = [0]}', "f32", ([1, nan],), [nan]),
        (
            'reduce %a {kind = "logsumexp", axes = [1]}',
            "f32",
            ([[-inf, -inf], [999, -inf]],),
            [[-inf], [999]],
        ),
        ('reduce %a {kind = "argmin", axes = [1]}', "f32", ([[2, 1, 1], [0, nan, nan]],), [[1], [1]]),
        ('reduce %a {kind = "argmax", axes = [1, 0]}', "f32", ([[0, 1, 2], [9, 0, 0]],), [[3]]),
        ('reduce %a {kind = "all", axes = [1]}', "f32", ([[-1, nan], [1, 0]],), [[True], [False]]),
        ("iota %a {axis = -2}", "f32", ([[5, 5], [5, 5]],), [[0, 0], [1, 1]]),
        ("gather %a, %b", "i32", ([[1, 2], [3, 4]], [1, -1, 2]), [[3, 4], [0, 0], [0, 0]]),
        ("group_index %a : tensor<5 x i32>", "i32", ([2, 1, 3, 4],), [0, 0, 2, 3, 3]),
        ("matmul %a, %b", "i8", ([[-128, 1]], [[-128], [2]]), [[16386]]),
        ("matmul %a, %b", "bf16", ([[inf, 1], [1, 2]], [[0, 1], [3, 4]]), [[nan, inf], [6, 9]]),
        ("matmul %a, %b", "bf16", (np.zeros((1, 0)), np.zeros((0, 2))), [[0, 0]]),
    ],
)
def test_meaning(op, element, operands, expected):
    np.testing.assert_array_equal(run(op, *((element, values) for values in operands)), expected)


@pytest.mark.parametrize(
    ("kind", "identity"),
    {
        "sum": 0,
        "mean": nan,
        "prod": 1,
        "max": -inf,
        "min": inf,
        "logsumexp": -inf,
        "argmax": -1,
        "any": 0,
        "all": 1,
    }.items(),
)
def test_a_reduction_over_nothing(kind, identity):
    np.testing.assert_array_equal(run(f'reduce %a {{kind = "{kind}", axes = [0]}}', ("f32", [])), [identity])


def test_to_blocked():
    blocked = run("to_blocked %a", ("i32", 1 + np.arange(130 * 5).reshape(130, 5)))
    assert blocked.shape == (2048,)
    assert blocked[[0, 3, 4, 16, 512, 513, 1024, 1536 + 16]].tolist() == [1, 4, 161, 6, 5, 0, 641, 650]


def test_grouped_matmul_cuts_rows_or_the_sum():
    op, rows = "grouped_matmul %a, %b, %c", ("bf16", [[1], [2], [3]])
    assert run(op, rows, ("bf16", [[[10]], [[20]]]), ("i32", [1, 2])).tolist() == [[10], [40], [0]]
    assert run(op, ("bf16", [[1, 1, 1]]), rows, ("i32", [2, 1, 9])).tolist() == [[[3]], [[0]], [[3]]]


def test_scaled_matmul():
    op = "scaled_matmul %a, %b, %c, %d {block_a = [1, 2], block_b = [2, 1]"
    operands = ("f8E4M3FN", [[1, 1, 1]]), ("f8E4M3FN", [[1, 1], [1, 1], [1, 1]])
    assert run(op + "}", *operands, ("f32", [[2, 3]]), ("f32", [[1, 2], [10, 20]])).tolist() == [[34, 68]]
    a, b = np.zeros(512), np.zeros(512)
    a[[0, 1]], b[[0, 1, 16, 17]] = [2, 3], [1, 10, 2, 20]
    assert run(op + ', scale_layout = "blocked"}', *operands, ("f32", a), ("f32", b)).tolist() == [[34, 68]]


BOUND = parse("""
epi.func @f(%x: tensor<2*N x f32>, %y: tensor<2*N x f32>, %s: i32) attributes {bounds = {N = 4}} {
  %a, %b, %c, %d = epi.split %x {axis = 0}
  epi.return %x, %s, 0.5
}""")


def vector(size, dtype=np.float32):
    return np.zeros(size, dtype)


def test_results_are_arrays_of_their_own():
    x = vector(4)
    same, scalar, half = interpret(BOUND, x, x, 3)
    assert not np.shares_memory(same, x)
    assert (scalar.shape, scalar.dtype, scalar, half) == ((), np.int32, 3, 0.5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((vector(4),), r"expected 3 arguments \(%x, %y, %s\), but got 1"),
        (([0.0], vector(4), 1), "%x needs a NumPy array"),
        ((vector(4, np.float64), vector(4), 1), "%x .* needs the dtype float32, but got float64"),
        ((vector((4, 1)), vector(4), 1), "%x .* needs rank 1"),
        ((vector(3), vector(3), 1), r"axis 0 of %x is 2\*N, which cannot be 3"),
        ((vector(2), vector(2), 1), "N/2 must be a whole number, but N = 1"),
        ((vector(12), vector(12), 1), "N is bounded by 4, but N = 6"),
        ((vector(4), vector(8), 1), r"%y .* needs the shape \(4,\), but got \(8,\)"),
        ((vector(4), vector(4), 1.5), "%s needs a number of type i32"),
        ((vector(4), vector(4), 2**31), "%s is i32, which cannot hold"),
    ],
)
def test_wrong_arguments(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interpret(BOUND, *args)

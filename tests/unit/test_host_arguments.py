"""The checks that come before any launch."""

import struct

import numpy as np
import pytest
from fgc.backends.plan import Buffer
from fgc.dialects.core.dims import Facts
from fgc.dialects.core.types import Element
from fgc.runtime import Kernel
from mock_cuda import K, M, N, counting, driver, empty, gemm, launch, library, operands, plan, tensor
from numpy.lib.stride_tricks import as_strided

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")


def refusal(kind, kernel, *args, **options):
    driver().take()
    with pytest.raises(kind) as raised:
        kernel(*args, **options)
    assert not driver().take()
    return str(raised.value)


def strided(array, shape, strides):
    return as_strided(array, shape, [stride * array.itemsize for stride in strides], subok=True)


@pytest.fixture
def kernel():
    return Kernel([library(gemm())])


def test_count(kernel):
    x, w, r = operands()
    message = refusal(TypeError, kernel, x, w)
    assert message.startswith("@f: the call needs 3 arguments (tensor<M x K x f16>,")
    assert message.endswith("got 2")
    assert "needs 1 entries in out" in refusal(TypeError, kernel, x, w, r, out=(r, r))


@pytest.mark.parametrize(
    ("kind", "w", "message"),
    [
        (TypeError, empty((128, 64), "bfloat16"), "needs tensor<N x K x f16>, got elements of bf16"),
        (TypeError, empty((128, 64), "float64"), "needs tensor<N x K x f16>, got elements of float64"),
        (TypeError, [1.0], "needs tensor<N x K x f16>, got list"),
        (TypeError, None, "needs tensor<N x K x f16>, got NoneType"),
        (ValueError, empty((128,)), "needs rank 2 (tensor<N x K x f16>), got rank 1"),
        (ValueError, empty((128, 32)), "needs K = 64 along axis 1, as argument 0 (%x) has, got 32"),
        (ValueError, np.ones((128, 64), "float16"), "needs a tensor on a CUDA device, got one on the CPU"),
        (ValueError, empty((128, 64), gpu=1), "needs to be on device 0, as argument 0 (%x) is, got device 1"),
    ],
)
def test_wrong_argument(kernel, kind, w, message):
    x, _, r = operands()
    assert refusal(kind, kernel, x, w, r) == f"@f: argument 1 (%w) {message}"


def test_wrong_result(kernel):
    assert "result 0 needs N = 128 along axis 1" in refusal(
        ValueError, kernel, *operands(), out=empty((256, 8))
    )
    assert "got elements of f32" in refusal(TypeError, kernel, *operands(), out=empty((256, 128), "float32"))


def test_addresses(kernel, monkeypatch):
    x, w, r = operands()
    odd = empty((x.nbytes + 1,), "uint8")[1:].view("float16").reshape(x.shape)
    assert "(%x) needs an address that is a multiple of 2" in refusal(ValueError, kernel, odd, w, r)
    monkeypatch.setattr(type(x), "address", 0)
    assert "(%x) needs memory for 16384 elements, got a null pointer" in refusal(ValueError, kernel, x, w, r)


def test_facts():
    kernel = Kernel([library(gemm(facts=Facts((N / 128,), {"K": 64})))])
    assert "(%w) needs N to be a multiple of 128, got 136" in refusal(ValueError, kernel, *operands(n=136))
    assert "(%x) needs K to be at most 64, got 72" in refusal(ValueError, kernel, *operands(k=72))
    assert kernel(*operands()).shape == (256, 128)


def test_limited_extent_is_refused_before_results_are_allocated(kernel):
    m = 2**31 - 2**16
    x, w, r = operands(1)
    message = refusal(ValueError, kernel, strided(x, (m, 64), (0, 1)), w, strided(r, (m, 128), (0, 1)))
    assert f"needs M to be at most {m - 1}, got {m}" in message


def test_scaled_and_packed_axes_bind_sizes():
    buffers = [
        tensor("z", "argument", "f32", 2 * N),
        tensor("q", "argument", "f4E2M1FN", N, K),
        tensor("y", "result", "f4E2M1FN", N.ceildiv(4), 3 * K),
    ]
    kernel = Kernel([library(plan(buffers, launch(), facts=Facts((K / 2,))))])
    y = kernel(empty((10,), "float32"), empty((5, 3), "uint8"))
    assert (y.shape, y.dtype) == ((2, 9), np.uint8)
    message = refusal(ValueError, kernel, empty((11,), "float32"), empty((5, 3), "uint8"))
    assert "(%z) needs 2*N = 10 along axis 0, got 11" in message
    assert "two elements to a byte" in refusal(
        TypeError, kernel, empty((10,), "float32"), empty((5, 3), "int8")
    )


def test_a_size_bound_by_a_multiple_must_divide():
    buffers = [tensor("z", "argument", "f32", 2 * N), tensor("y", "result", "f32", N)]
    kernel = Kernel([library(plan(buffers, launch()))])
    assert "needs a multiple of 2 along axis 0" in refusal(ValueError, kernel, empty((11,), "float32"))


@pytest.fixture
def scalars():
    buffers = [Buffer(name, "argument", Element(name), None) for name in ("f32", "i32", "i64", "i1")]
    buffers += [tensor("v", "argument", "f16", M), tensor("y", "result", "f16", M)]
    return Kernel([library(plan(buffers, launch(buffers=(0, 1, 2, 3, 4))))])


def test_scalars_fill_the_low_end_of_a_word(scalars):
    v = counting((8,))[::2]
    driver().take()
    scalars(np.float32(1.5), -2, -(2**40), np.True_, v)
    (launched,) = driver().take()
    bits = struct.unpack("<I", struct.pack("<f", 1.5))[0]
    assert launched.words[:6] == [bits, 2**32 - 2, -(2**40), 1, v.address, 2]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (ValueError, (1e39, 0, 0, 0), "(%f32) needs a number in the range of f32, got 1e+39"),
        (ValueError, (0, 2**31, 0, 0), "(%i32) needs a number in the range of i32, got 2147483648"),
        (ValueError, (0, 0, 0, 2), "(%i1) needs a number in the range of i1, got 2"),
        (TypeError, (0, 0.5, 0, 0), "(%i32) needs a number of type i32, got float"),
        (TypeError, ("1", 0, 0, 0), "(%f32) needs a number of type f32, got str"),
    ],
)
def test_wrong_scalar(scalars, kind, values, message):
    assert refusal(kind, scalars, *values, empty((4,))).endswith(message)


def test_names_stay_text():
    name = '"); %s %n ??/ \\ */ é\n'
    buffers = [tensor(name, "argument", "f16", M), tensor("y", "result", "f16", M)]
    kernel = Kernel([library(plan(buffers, launch(), name=name))])
    assert refusal(ValueError, kernel, empty((2, 2))).startswith(
        f"@{name}: argument 0 (%{name}) needs rank 1"
    )


def test_architecture(kernel):
    arguments = [empty(each.shape, gpu=2) for each in operands()]
    assert "needs an sm_90a GPU, got device 2, which is sm_80" in refusal(RuntimeError, kernel, *arguments)


def test_wrong_stream(kernel):
    assert "stream needs a CUDA stream" in refusal(TypeError, kernel, *operands(), stream="side")


def test_in_place_needs_exactly_the_input(kernel):
    x, w, r = operands(64, 64, 64)
    assert kernel(x, w, r, out=r) is r
    assert "overlaps argument 2 (%r)" in refusal(ValueError, kernel, x, w, r, out=r.T)
    assert "overlaps argument 0 (%x)" in refusal(ValueError, kernel, x, w, r, out=x)
    assert "overlaps argument 0 (%x)" in refusal(ValueError, kernel, r, w, r, out=r)
    tall = empty((65, 64))
    assert "overlaps argument 2 (%r)" in refusal(ValueError, kernel, x, w, tall[1:], out=tall[:-1])


@pytest.mark.parametrize("strides", [(0, 1), (64, 0), (63, 1), (1, 1)])
def test_a_result_may_not_overlap_itself(kernel, strides):
    out = strided(empty((64, 64)), (64, 64), strides)
    assert "strides that overlap" in refusal(ValueError, kernel, *operands(64, 64, 64), out=out)


def test_windows_are_refused_exactly_when_they_share_memory():
    buffers = [tensor("x", "argument", "f16", M, N), tensor("y", "result", "f16", M, N)]
    kernel = Kernel([library(plan(buffers, launch()))])
    random, base, outcomes = np.random.default_rng(0), empty((24, 24)), []

    def window(shape):
        whole = base.T if random.random() < 0.3 else base
        steps, starts = random.choice([-2, -1, 1, 2, 3], 2), random.integers(0, 4, 2)
        return whole[:: steps[0], :: steps[1]][starts[0] :, starts[1] :][: shape[0], : shape[1]]

    for _ in range(2000):
        shape = random.integers(1, 6, 2)
        x, y = window(shape), window(shape)
        outcomes.append(np.shares_memory(x, y))
        if outcomes[-1]:
            assert "overlaps argument 0" in refusal(ValueError, kernel, x, out=y)
        else:
            assert kernel(x, out=y) is y
    assert 100 < sum(outcomes) < 1900
    wide = empty((200_000, 16))
    assert kernel(wide[:, :8], out=wide[:, 8:]).shape == (200_000, 8)

"""Tensors and offsets past 2^31 elements. Inputs are dyadic, so PyTorch's results on the GPU are exact."""

import pytest
from harness import DEVICE, FUSED, POINTWISE, both_programs, mnk, to_torch, torch

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
ROWS = 2048


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


def dyadic(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, dtype=dtype, device=DEVICE).mul_(0.5)


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def test_pointwise_tensors_past_2_to_the_31(m=2**16 + 129, n=2**15 + 8):
    x, w, r, b, c = dyadic(m, 16), dyadic(n, 16), dyadic(m, n), dyadic(n), dyadic(m, 1, dtype=torch.float32)
    y, z = POINTWISE.kernel(x, w, r, b, c, 2.0, out=(nans(m, n, dtype=torch.bfloat16), nans(m, n)))
    for rows in (slice(start, start + ROWS) for start in range(0, m, ROWS)):
        expected = x[rows].float() @ w.float().T * 2 + b
        assert torch.equal(z[rows], expected), rows
        assert torch.equal(y[rows], ((expected.relu() * c[rows] + r[rows]) / 2).bfloat16()), rows


def test_fused_tensors_past_2_to_the_31(cases=((2**16 + 129, 2**15 + 3, 16), (2**23 + 3, 8, 264))):
    """The first is copied through temporaries, and the second has a large operand."""
    for m, n, k in cases:
        x, w, r, b = dyadic(m, k), dyadic(2 * n, k), dyadic(m, n), dyadic(n)
        c, step = dyadic(m, 1, dtype=torch.float32), ROWS * 2**15 // max(n, k)
        out = (nans(m, n, dtype=torch.bfloat16), nans(m, 1), nans(1, n))
        y, peaks, sums = FUSED.kernel(x, w, r, b, c, 2.0, out=out)
        total, magnitude = 0, 0
        for rows in (slice(start, start + step) for start in range(0, m, step)):
            gate, up = (x[rows].float() @ w.float().T).chunk(2, dim=1)
            expected = ((gate + b).relu() * up * c[rows] + 2 * r[rows]) / 2
            assert torch.equal(y[rows], expected.bfloat16()), (m, rows)
            assert torch.equal(peaks[rows], expected.amax(1, keepdim=True)), (m, rows)
            total += expected.sum(0, dtype=torch.float64)
            magnitude += expected.abs().sum(0, dtype=torch.float64)
        assert ((sums[0] - total).abs() <= 1e-6 * magnitude).all()
        del x, r, y, out


@both_programs
def test_offsets_past_2_to_the_31(program, pitch=2**26):
    """Small tensors whose rows lie far apart, side by side in one buffer."""
    size = 136
    memory = torch.empty(size * pitch, dtype=torch.uint8, device=DEVICE)
    starts = iter(range(0, pitch // 2, 4096))

    def spread(tensor):
        step = pitch // max(len(tensor) // size, 1) // tensor.itemsize
        start = next(starts) // tensor.itemsize
        return (
            memory.view(tensor.dtype).as_strided(tensor.shape, (step, 1)[: tensor.ndim], start).copy_(tensor)
        )

    *arrays, alpha = args = program.inputs(mnk(size, size, 72))
    out = [spread(output.tensor) for output in program.outputs(mnk(size, size, 72))]
    program.check(args, program.kernel(*(spread(to_torch(array)) for array in arrays), alpha, out=out))

"""Tensors and offsets past 2^31 elements. Inputs are dyadic, so PyTorch's results on the GPU are exact."""

import pytest
from harness import (
    DEVICE,
    FUSED,
    POINTWISE,
    Program,
    both_programs,
    default_backend_only,
    mnk,
    to_torch,
    torch,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning"),
    pytest.mark.skipif(torch.cuda.get_device_properties(0).total_memory < 22e9, reason="needs 22 GB"),
]
ROWS, FP8 = 2048, torch.float8_e4m3fn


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


@default_backend_only
def test_swapped_weights_past_2_to_the_31(n=2**18 + 72, k=2**13):
    x, w, r = dyadic(5, k), dyadic(n, k), dyadic(5, n)
    kernel = Program.example("residual", schedule={"swap": True, "split_k": 2}).kernel
    y = kernel(x, w, r, out=nans(5, n, dtype=torch.bfloat16))
    for part in (slice(start, start + 16 * ROWS) for start in range(0, n, 16 * ROWS)):
        assert torch.equal(y[:, part], (x.float() @ w[part].float().T + r[:, part]).bfloat16()), part


def test_scaled_groups_of_rows_past_2_to_the_31(m=2**23 + 131, size=256):
    text = """epi.func @f(%x: tensor<M x K x f8E4M3FN>, %w: tensor<G x K x N x f8E4M3FN>,
                          %ends: tensor<G x i32>, %sx: tensor<M x ceildiv(K, 128) x f32>,
                          %sw: tensor<G x ceildiv(K, 128) x ceildiv(N, 128) x f32>) {
      %acc = epi.grouped_matmul %x, %w, %ends, %sx, %sw {block_a = [1, 128], block_b = [128, 128]}
      %y = epi.cast %acc {to = bf16}
      epi.return %y
    }"""
    x, w = dyadic(m, size).to(FP8), dyadic(3, size, size).to(FP8).mT
    sx, sw = dyadic(m, 2, dtype=torch.float32), dyadic(3, 2, 2, dtype=torch.float32)
    ends = [77, m - 9, m]
    y = nans(m, size, dtype=torch.bfloat16)
    Program(text).kernel(x, w, torch.tensor(ends, dtype=torch.int32, device=DEVICE), sx, sw, out=y)
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        weights = w[group].float() * sw[group].repeat_interleave(128, 0).repeat_interleave(128, 1)
        for rows in (slice(first, min(first + 2**19, end)) for first in range(start, end, 2**19)):
            expected = (x[rows].float() * sx[rows].repeat_interleave(128, 1)) @ weights
            assert torch.equal(y[rows], expected.bfloat16()), rows


@default_backend_only
def test_groups_of_k_past_2_to_the_31(tokens=2**20 + 77, m=2048, n=8):
    text = """epi.func @f(%x: tensor<T x M x bf16>, %w: tensor<T x N x bf16>, %ends: tensor<G x i32>) {
      %xt = epi.transpose %x
      %acc = epi.grouped_matmul %xt, %w, %ends
      epi.return %acc
    }"""
    x, w, ends = dyadic(tokens, m), dyadic(tokens, n), [*range(5, tokens, 2**16), tokens]
    y = nans(len(ends), m, n)
    Program(text).kernel(x, w, torch.tensor(ends, dtype=torch.int32, device=DEVICE), out=y)
    for result, a, b in zip(y, x.tensor_split(ends), w.tensor_split(ends), strict=False):
        assert torch.equal(result, a.T.float() @ b.float())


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

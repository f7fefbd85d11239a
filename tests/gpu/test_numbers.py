"""Every op on the values where its meaning has corners: NaN, infinities, ties, limits and zeros."""

import ml_dtypes
import numpy as np
import pytest
import samples
from corners import PROGRAMS, TAILS, across_the_range
from fgc.compiler import interpret
from harness import Program, to_numpy


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_corners(name, fast_math):
    text, args = PROGRAMS[name]
    program = Program(text, fast_math=fast_math)
    program.check(args, program.kernel(*program.tensors(args)))


def test_default_functions_keep_their_tails():
    """Relative to the true value, each is well within f16's rounding, down to bf16's least subnormal."""
    text, (grid,) = across_the_range()
    args = [np.concatenate([grid, samples.operands(np.random.default_rng(0), 2**17)])]
    program = Program(text)
    results = program.kernel(*program.tensors(args))
    program.check(args, results)
    for name, got, true in zip(TAILS, results, interpret(program.module, *args), strict=True):
        np.testing.assert_allclose(to_numpy(got), true, rtol=2**-13, atol=2**-142, err_msg=name)


_WIDTH = 128
_IN_AN_EPILOGUE = Program("""
epi.func @f(%x: tensor<M x K x bf16>, %w: tensor<K x 128 x bf16>, %c: tensor<M x 128 x f32>,
            %b: tensor<M x 128 x f32>) {
  %zero = epi.matmul %x, %w
  %a = epi.sub %c, %zero
  %recip = epi.recip %a
  %sqrt = epi.sqrt %a
  %div = epi.div %a, %b
  %minus = epi.neg %a
  %wide = epi.div %minus, %b
  %narrow = epi.cast %wide {to = f16}
  %size = epi.abs %a
  %peak = epi.reduce %size {kind = "max", axes = [1]}
  %fraction = epi.div %a, %peak
  %step = epi.cast %peak {to = f8E8M0FNU, round = "up"}
  %units = epi.div %a, %step
  %by_constant = epi.div %a, 448.0
  %pow = epi.pow %a, %b
  %tanh = epi.tanh %a
  %square = epi.mul %tanh, %tanh
  %slope = epi.sub 1.0, %square
  %erf = epi.erf %a
  %gate = epi.add %erf, 1.0
  epi.return %recip, %sqrt, %div, %narrow, %fraction, %units, %by_constant, %pow, %slope, %gate
}""")
"""Every form of `div`, `tanh` and `erf`, and the ops that the last test leaves out. One build serves all."""


def _in_an_epilogue(a, b):
    """The arguments and the results, with the operands in rows."""
    a, b = (np.resize(each, (-(-len(each) // _WIDTH), _WIDTH)) for each in (a, b))
    args = [*(np.zeros(shape, ml_dtypes.bfloat16) for shape in ((len(a), 8), (8, _WIDTH))), a, b]
    return args, _IN_AN_EPILOGUE.kernel(*_IN_AN_EPILOGUE.tensors(args))


def test_epilogue_functions_are_within_their_errors():
    rng = np.random.default_rng(0)
    x = samples.operands(rng, 2**16)
    for a, b in ((x, rng.permutation(x)), samples.powers(rng, 2**15)):
        _IN_AN_EPILOGUE.check(*_in_an_epilogue(a, b))


def test_epilogue_quotients_are_correctly_rounded():
    a, b = samples.quotients(np.random.default_rng(0), 2**16)
    # With each divisor beside its dividend in a row that is otherwise zero, it is the row's peak if larger.
    pairs = np.zeros((len(a[::32]), _WIDTH), np.float32)
    pairs[:, 0], pairs[:, 1] = a[::32], b[::32]
    for operands in ((a, b), (pairs.ravel(), pairs.ravel())):
        args, results = _in_an_epilogue(*operands)
        for got, true in zip(results[:7], interpret(_IN_AN_EPILOGUE.module, *args), strict=False):
            samples.assert_same_bits(to_numpy(got), true, *args[2:])


@pytest.mark.parametrize("exponent", [0, 127, 128, 253, 254])
def test_epilogue_rounding_of_every_significand(exponent):
    """Whether one step from MUFU's result is enough depends on the hardware's tables."""
    a = np.arange(exponent << 23, exponent + 1 << 23, dtype=np.uint32).view(np.float32)
    b = np.random.default_rng(exponent).permutation(a)
    _, (recip, sqrt, div, *_) = _in_an_epilogue(a, b)
    with np.errstate(all="ignore"):
        for got, true in ((recip, 1 / a), (sqrt, np.sqrt(a)), (div, a / b)):
            samples.assert_same_bits(to_numpy(got).ravel(), true, a, b)

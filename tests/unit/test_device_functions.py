"""The default backend's scalar functions, emulated with the worst errors that PTX allows the hardware."""

import numpy as np
import pytest
import samples
from corners import TAILS
from emulated_device import run
from fgc.compiler import interpret, parse, run_pipeline
from fgc.compiler.check import Mismatch, check
from fgc.compiler.syntax.parser import epi_function
from fgc.dialects.epi import ConstantOp
from fgc.dialects.reference.functions import propagate

COUNT = 2**14
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def program(body, arguments="%x: tensor<N x f32>"):
    return parse(f"epi.func @f({arguments}) {{\n{body}\nepi.return %y\n}}")


def emulated(module, *args, **forms):
    """The result of a pointwise program. `forms` names the functions of some ops."""

    def step(op, operands):
        if isinstance(op, ConstantOp):
            return [np.float32(op.attr("value"))]
        name = forms.get(op.mnemonic, op.mnemonic)
        return [run(name, *operands, newton_rounds=name in ("div", "recip", "sqrt"))]

    run_pipeline(module := module.clone(), "decompose")
    return propagate(epi_function(module, None), args, step)[0]


@pytest.mark.parametrize("op", TAILS)
def test_a_function_is_within_its_error_everywhere(op, rng):
    name, _, options = op.partition(" ")
    module, x = program(f"%y = epi.{name} %x {options}"), samples.operands(rng, COUNT)
    got, true = emulated(module, x), interpret(module, x)
    check(module, [x], got)
    exact = (x == 0) | ~np.isfinite(x)
    if name not in ("softplus", "erfc"):  # a polynomial gives their values at zero
        samples.assert_same_bits(got[exact], true[exact], x[exact])


def test_powers(rng):
    module = program("%y = epi.pow %a, %b", "%a: tensor<N x f32>, %b: tensor<N x f32>")
    a, b = samples.powers(rng, COUNT)
    got, true = run("pow_", a, b), interpret(module, a, b)
    check(module, [a, b], got)
    special = (a == 0) | (b == 0) | (np.abs(a) == 1) | ~np.isfinite(a) | ~np.isfinite(b)
    samples.assert_same_bits(got[special], true[special], a[special], b[special])


@pytest.mark.parametrize("capability", [80, 90])
def test_quotients_are_correctly_rounded(capability, rng):
    a, b = samples.quotients(rng, COUNT)
    true, settings = a / b, {"capability": capability, "newton_rounds": True}
    samples.assert_same_bits(run("div", a, b, **settings), true, a, b)

    fraction = ~(np.abs(a) > np.abs(b))
    samples.assert_same_bits(run("fraction_div", a, b, **settings)[fraction], true[fraction])

    def narrowed(x):
        return np.where(np.abs(x) < 2.0**-125, x * 0, np.clip(x, -(2.0**100), 2.0**100))

    samples.assert_same_bits(narrowed(run("narrow_div", a, b, **settings)), narrowed(true), a, b)

    b = np.ldexp(np.sign(b), rng.integers(-127, 128, len(b)))
    samples.assert_same_bits(run("power_div", a, b, **settings), a / b, a, b)


def test_reciprocals_and_roots_are_correctly_rounded(rng):
    first_order_fails = [float.fromhex(f"0x1.{each}") for each in ("94cd22p126", "fffffcp126", "a887e4p127")]
    x = np.concatenate([samples.operands(rng, COUNT), first_order_fails * 20], dtype=np.float32)
    samples.assert_same_bits(run("recip", x, newton_rounds=True), 1 / x, x)
    samples.assert_same_bits(run("sqrt", x, newton_rounds=True), np.sqrt(x), x)


@pytest.mark.parametrize("name", ["tanh", "erf"])
@pytest.mark.parametrize(
    ("users", "hidden"),
    [
        ("%y = epi.add %t, 1.0", True),
        ("%half = epi.mul %t, 0.5\n%y = epi.sub 0.5, %half", True),
        ("%square = epi.mul %t, %t\n%y = epi.sub 1.0, %square", True),
        ("%y = epi.add %t, 1e-3", False),
        ("%y = epi.add %t, %x", False),
        ("%y = epi.mul %t, 2.0", False),
    ],
)
def test_only_a_large_constant_hides_the_error_of_an_offset_form(name, users, hidden, rng):
    module, x = program(f"%t = epi.{name} %x\n{users}"), samples.operands(rng, COUNT)
    try:
        check(module, [x], emulated(module, x, **{name: f"offset_{name}"}))
    except Mismatch:
        assert not hidden
    else:
        assert hidden

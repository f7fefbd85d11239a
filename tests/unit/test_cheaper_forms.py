"""Which form of an op a kernel gets, and what the cost models are told of it."""

import re

import pytest
from fgc.compiler import parse
from fgc.compiler.driver.lowering import gemms_of, lower
from fgc.dialects.epi import PointwiseOp
from fgc.passes.schedule.instructions import issue_slots

_FORMS = r"(?:scalar\.|ops::)(\w*(?:div|tanh|erf))\b"
_FP8 = "%y = epi.cast %q {to = f8E4M3FN}"
_SUM = '%total = epi.reduce %e {kind = "sum", axes = [1]}'
_PEAK = '%e = epi.abs %a\n%peak = epi.reduce %e {kind = "max", axes = [1]}'


def lowered(body, first="%a = epi.matmul %x, %w", **options):
    arguments = "%x: tensor<M x K x bf16>, %w: tensor<K x 128 x bf16>, %c: tensor<M x 128 x f32>"
    arguments += ", %row: tensor<M x 1 x f32>, %column: tensor<128 x f32>"
    returned = "" if "epi.return" in body else "epi.return %y"
    return lower(parse(f"epi.func @f({arguments}) {{\n{first}\n{body}\n{returned}\n}}"), **options)


def forms(*arguments, **options):
    sources = (launch.source for launch in lowered(*arguments, **options).plan.launches)
    return set(re.findall(_FORMS, "".join(sources)))


@pytest.mark.parametrize(
    ("form", "body"),
    [
        ("div", "%y = epi.div %a, %row"),
        ("div", "%q = epi.div %a, %row\n%y = epi.cast %q {to = bf16}"),
        ("div", f"%q = epi.div %a, %row\n{_FP8}\nepi.return %y, %q"),
        ("div", "%p = epi.div %a, %row\n%q = epi.ceil %p\n" + _FP8),
        ("div", "%i = epi.cast %a {to = i32}\n%q = epi.div %i, 4\n" + _FP8),
        ("narrow_div", "%q = epi.div %a, %row\n" + _FP8),
        ("narrow_div", "%p = epi.div %a, %row\n%q = epi.clamp %p, -448, 448\n" + _FP8),
        ("power_div", "%y = epi.div %a, -0.125"),
        ("div", f"%y = epi.div %a, {2.0**-128}"),
        ("power_div", '%s = epi.cast %row {to = f8E8M0FNU, round = "up"}\n%y = epi.div %a, %s'),
        ("fraction_div", f"%e = epi.exp %a\n{_SUM}\n%y = epi.div %e, %total"),
        ("fraction_div", f"{_PEAK}\n%safe = epi.max %peak, 1e-9\n%y = epi.div %a, %safe"),
        ("div", f"{_PEAK}\n%less = epi.add %peak, -1.0\n%y = epi.div %a, %less"),
        ("div", f"{_PEAK}\n%y = epi.div %c, %peak"),
        ("div", f"%e = epi.sin %a\n{_SUM}\n%y = epi.div %e, %total"),
        ("offset_tanh", "%t = epi.tanh %a\n%half = epi.mul %t, 0.5\n%y = epi.add %half, 0.5"),
        ("offset_tanh", "%t = epi.tanh %a\n%square = epi.mul %t, %t\n%y = epi.sub 1, %square"),
        ("offset_erf", "%t = epi.erf %a\n%y = epi.add 1.0, %t"),
        ("tanh", "%t = epi.tanh %a\n%y = epi.add %t, 0.5"),
        ("tanh", "%t = epi.tanh %a\n%y = epi.add %t, %c"),
        ("tanh", "%t = epi.tanh %a\n%large = epi.mul %t, -30.0\n%y = epi.add %large, 1.0"),
        ("tanh", "%t = epi.tanh %a\n%y = epi.add %t, 1.0\nepi.return %y, %t"),
    ],
)
def test_the_form_follows_from_operands_and_users(form, body):
    assert forms(body) == {form}


def test_where_there_are_no_cheaper_forms():
    body = "%t = epi.tanh %a\n%p = epi.add %t, 1.0\n%q = epi.div %p, %row\n" + _FP8
    assert forms(body) == {"offset_tanh", "narrow_div"}
    assert forms(body, fast_math=True) == {"fast_tanh", "fast_div"}
    assert forms(body, backend="evt") == {"tanh", "div"}
    assert forms(body, first="%a = epi.neg %c") == {"tanh", "narrow_div"}


def test_a_shared_divisor_and_fast_math_cost_less():
    def slots(divisor, fast_math=False):
        (gemm,) = gemms_of(lowered(f"%y = epi.div %a, {divisor}").module)
        return sum(issue_slots(op, fast_math) for op in gemm.all(PointwiseOp))

    assert slots("%c", True) < slots("%row") == slots("3.0") < slots("%column") < slots("%c") == slots("%a")

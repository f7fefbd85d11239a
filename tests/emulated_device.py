"""Runs the default backend's scalar functions on NumPy arrays, with MUFU as inaccurate as PTX allows.

`scalar` is `fgc.backends.cutedsl.core.scalar`, imported over this module in place of `dsl.py`.
"""

import importlib
import operator
import sys
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from types import ModuleType

import numpy as np
from fgc.backends import cutedsl

_DTYPES = {"f32": np.float32, "i32": np.uint32, "i64": np.uint64, "i1": np.bool_}
_TINY = 2.0**-126


@dataclass
class Machine:
    """`errors` draws which way each approximate instruction errs. With `newton_rounds`, a reciprocal or
    reciprocal root errs only so far that one Newton step still rounds correctly, as ptxas assumes."""

    errors: np.random.Generator
    capability: int = 90
    newton_rounds: bool = False


machine = Machine(np.random.default_rng(0))


def target():
    return machine


class Value:
    def __init__(self, array, element):
        self.array, self.element = np.asarray(array).astype(_DTYPES[element]), element

    def _apply(self, function, other, element=None):
        other = as_value(other, self.element)
        common = "i64" if other.element == "i64" else self.element
        return Value(function(self.to(common).array, other.to(common).array), element or common)

    __add__, __sub__, __mul__ = (partialmethod(_apply, operator.add), partialmethod(_apply, operator.sub),
                                 partialmethod(_apply, operator.mul))  # fmt: skip
    __and__, __or__ = partialmethod(_apply, operator.and_), partialmethod(_apply, operator.or_)
    __xor__ = partialmethod(_apply, operator.xor)
    __lshift__, __rshift__ = partialmethod(_apply, operator.lshift), partialmethod(_apply, operator.rshift)
    __lt__ = partialmethod(_apply, operator.lt, element="i1")
    __gt__ = partialmethod(_apply, operator.gt, element="i1")
    equals = partialmethod(_apply, operator.eq, element="i1")

    def __rsub__(self, other):
        return constant(other, self.element) - self

    def compare(self, predicate, other):
        return self._apply(getattr(operator, predicate), other, "i1")

    def convert(self, name, element):
        assert name == "sitofp"
        return Value(self.array.view(f"i{self.array.itemsize}"), element)

    def to(self, element):
        return Value(self.array, element)

    def view(self, element):
        return Value(self.array.view(_DTYPES[element]), element)

    def select(self, chosen, other):
        element = next((each.element for each in (chosen, other) if isinstance(each, Value)), "i32")
        return Value(np.where(self.array, *(as_value(x, element).array for x in (chosen, other))), element)


def constant(number, element):
    return Value(number if element == "f32" else np.uint64(int(number) % 2**64), element)


def as_value(number, element="i32"):
    return number if isinstance(number, Value) else constant(number, element)


def _f32(x):
    return np.asarray(x).astype(np.float32).astype(np.float64)


def _fma(a, b, c):
    """The product is exact in float64. Rounding the sum to odd there keeps a second rounding harmless."""
    product = a * b
    total = np.asarray(product + c)
    part = total - product
    lost = (product - (total - part)) + (c - part)
    nudged = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return _f32(np.where(nudged, np.nextafter(total, np.copysign(np.inf, lost)), total))


def _towards_zero(exact):
    nearest = exact.astype(np.float32)
    return np.where(np.abs(nearest) > np.abs(exact), np.nextafter(nearest, np.float32(0)), nearest)


def _flushed(x):
    return np.where(np.abs(x) < _TINY, np.copysign(0, x), x)


def _direction(x):
    return machine.errors.choice([-1, -1, 0, 1, 1], np.shape(x))


def _is_exact(true):
    """MUFU is exact where the result is a power of two, zero or not finite."""
    return ~(np.abs(np.frexp(true)[0]) > 0.5) | ~np.isfinite(true)


def _off_by_ulps(true, ulps):
    """From the correctly rounded result, but never across a power of two."""
    power = np.ldexp(1.0, np.frexp(true)[1] - 1)
    size = np.round(np.abs(true) / power * 2**23) + _direction(true) * ulps
    return np.where(_is_exact(true), true, np.copysign(np.clip(size * 2.0**-23, 1, 2) * power, true))


def _off_by(true, error):
    """The furthest f32 that is within the error."""
    wanted = true + _direction(true) * error
    got = wanted.astype(np.float32)
    got = np.where(np.abs(got - true) > error, np.nextafter(got, true.astype(np.float32)), got)
    return np.where(np.isfinite(true) & (true != 0), got, true).astype(np.float64)


def _seed(drawn, true, rounds_correctly):
    """`drawn`, or else the first f32 around `true` from which a Newton step rounds correctly."""
    nearest = true.astype(np.float32)
    for other in (nearest, *(np.nextafter(nearest, np.float32(end)) for end in (np.inf, -np.inf))):
        drawn = np.where(_is_exact(true) | rounds_correctly(drawn), drawn, other)
    return drawn


def _rcp(x):
    x = _flushed(x)
    y = _off_by_ulps(1 / x, 1)
    if machine.newton_rounds:
        y = _seed(y, 1 / x, lambda y: _fma(y, _fma(-x, y, 1), y) == _f32(1 / x))
    return _flushed(y)


def _rsqrt(x):
    def rounds_correctly(y):
        root = _f32(x * y)
        return _fma(_fma(-root, root, x), y / 2, root) == _f32(np.sqrt(x))

    true = 1 / np.sqrt(x)
    y = _off_by(true, true * 2**-22.9)
    return _seed(y, true, rounds_correctly) if machine.newton_rounds else y


def _ex2(x):
    return _flushed(_f32(_off_by_ulps(np.exp2(x), 2)))


def _lg2(x):
    true = np.log2(_flushed(x))
    return _off_by(true, 2.0**-22 * np.fmax(np.abs(true), 1))


_ON_FLOATS = {
    "add.rn": lambda a, b: a + b,
    "mul.rn": lambda a, b: a * b,
    "mul.rz": lambda a, b: _towards_zero(a * b),
    "fma.rn": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.xorsign.abs": lambda x, limit: np.where(np.isnan(x), limit, np.clip(x, -limit, limit)),
    "cvt.rni.f32": np.rint,
    "rcp.approx.ftz": _rcp,
    "rsqrt.approx.ftz": lambda x: _rsqrt(_flushed(x)),
    "ex2.approx.ftz": _ex2,
    "lg2.approx.ftz": _lg2,
    # ptxas expands the rest.
    "rsqrt.approx": _rsqrt,
    "ex2.approx": lambda x: np.where(x < -126, _ex2(x / 2) ** 2, _ex2(x)),
    "lg2.approx": lambda x: np.where(np.abs(x) < _TINY, _lg2(x * 2**24) - 24, _lg2(x)),
}


def compute(text, element, *operands):
    name = text.split()[0]
    if name == "shf.l.wrap.b32":
        low, high, count = operands
        return ((high.to("i64") << 32 | low) << (count & 31) >> 32).to("i32")
    arrays = (each.array.astype(np.float64) for each in operands)
    return Value(_ON_FLOATS[name.removesuffix(".f32")](*arrays), element)


def library(name, *operands):
    raise NotImplementedError(f"libdevice's {name} is not emulated")


def _import_scalar():
    package = ModuleType("emulated_core")
    package.__path__ = [str(Path(cutedsl.__file__).with_name("core"))]
    package.ptx = ModuleType("ptx")
    sys.modules.update({"emulated_core": package, "emulated_core.dsl": sys.modules[__name__]})
    return importlib.import_module("emulated_core.scalar")


scalar = _import_scalar()


def run(name, *arrays, **settings):
    """The function of this name in `scalar.py`, on f32 arrays. `settings` are a `Machine`'s."""
    global machine
    machine = Machine(machine.errors, **settings)
    with np.errstate(all="ignore"):
        return getattr(scalar, name)(*(Value(array, "f32") for array in arrays)).array

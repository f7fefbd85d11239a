"""f32 operands from the whole range, and those on which a function that is nearly right goes wrong."""

import numpy as np
from corners import FLOATS


def near_ties(significands, distance):
    """For odd 24-bit divisors b, dividends a where a / b is `distance / 2b` ulp from a tie, if there are any.

    That is a * 2^k = b * m + distance, for an odd m of 25 bits.
    """
    b = np.asarray(significands, np.int64)
    inverse = b
    for _ in range(4):  # Newton's iteration for the inverse modulo 2^25
        inverse = inverse * ((2 - b * inverse) % 2**25) % 2**25
    m = -distance * inverse % 2**24 + 2**24
    a = (b * m + distance) >> 24
    exact = a.astype(np.float32) == a
    return a[exact].astype(np.float32), b[exact].astype(np.float32)


def any_bits(rng, count):
    return rng.integers(0, 2**32, count, np.uint32).view(np.float32)


def _with_corners(a, b):
    corners = np.meshgrid(FLOATS, FLOATS)
    return [np.concatenate([x, y.ravel()], dtype=np.float32) for x, y in zip((a, b), corners, strict=True)]


def operands(rng, count):
    """Of every exponent, where functions change their formula or overflow, and near the zeros of sine."""
    edges = [0.65, 0.7, 1, 2**0.75, 2**-0.75, 2**0.75 - 1, 2**-0.75 - 1]
    edges += [87.33654, 88.72284, 103.97208, 126, 128]
    beside = np.array(edges, np.float32).view(np.int32)[:, None] + np.arange(-64, 65, dtype=np.int32)
    turns = [*np.arange(1, 2000) * np.pi / 2, 16367173 * 2.0**72, 16367173 * 2.0**73]
    special = np.concatenate([beside.view(np.float32).ravel(), turns])
    spread = [rng.uniform(-2, 2, count), rng.normal(0, 4, count), rng.uniform(-150, 130, count)]
    return np.concatenate([any_bits(rng, count), *spread, special, -special, FLOATS], dtype=np.float32)


def powers(rng, count):
    """Bases and exponents whose powers span the range. A base near the root of 2 is the hardest."""
    near = (rng.normal(centre, width, count) for centre, width in ((1, 1e-3), (2**0.5, 0.02), (1.2, 0.2)))
    a = np.concatenate([np.abs(any_bits(rng, count)), *near], dtype=np.float32)
    with np.errstate(all="ignore"):
        b = rng.uniform(-152, 130, len(a)) / np.log2(a)
    a = np.concatenate([a, -a, any_bits(rng, count)])
    return _with_corners(a, np.concatenate([b, np.rint(b * 2) / 2, any_bits(rng, count)], dtype=np.float32))


def assert_same_bits(got, wanted, *operands):
    """Any NaN stands for any other."""
    word = f"u{got.itemsize}"
    wrong = (got.view(word) != wanted.view(word)) & ~(np.isnan(got) & np.isnan(wanted))
    shown = [[float(x).hex() for x in each[wrong][:3]] for each in (*operands, got, wanted)]
    assert not wrong.any(), f"{wrong.sum()} are wrong; the first operands, results and right results: {shown}"


def quotients(rng, count):
    """Dividends and divisors, at most `count` of each of ten kinds."""
    odd = np.concatenate([[2**24 - 1, 2**23 + 1], rng.integers(2**22, 2**23, count - 2) * 2 + 1])
    pairs = [near_ties(odd, distance) for distance in (-1, 1, -3, 3)]

    # Quotients on and beside the ties between subnormals.
    b = rng.integers(1, 2 ** rng.integers(1, 25, count))
    ties = b * (rng.integers(0, 2**23 // b + 1) * 2 + 1)
    pairs += [(np.ldexp(ties + step, -50), np.ldexp(b, 100)) for step in (-1, 0, 1)]

    # Quotients on both sides of overflow.
    b = rng.uniform(0.5, 1, count).astype(np.float32)
    pairs += [(np.ldexp(np.nextafter(b, np.float32(end)), 100), np.ldexp(b, -28)) for end in (0, 1)]

    a, b = (np.concatenate(each) for each in zip(*pairs, strict=True))
    both, alone = rng.integers(-130, 110, len(a)), rng.integers(-150, 128, len(a))
    placed = slice(sum(len(each) for each, _ in pairs[:4]), None)  # whose quotients have their exponents
    both[placed], alone[placed] = rng.integers(-70, 1, len(a))[placed], 0
    signs = rng.choice([-1, 1], (2, len(a)))
    with np.errstate(all="ignore"):
        a, b = (signs * [np.ldexp(a, both + alone), np.ldexp(b, both)]).astype(np.float32)
    return _with_corners(*(np.concatenate([each, any_bits(rng, count)]) for each in (a, b)))

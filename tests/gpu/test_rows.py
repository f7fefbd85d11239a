"""The row kernel at every kind of size and layout. Each program is built once."""

import functools

import numpy as np
import pytest
from harness import DEVICE, LAYOUTS, Program, default_backend_only, torch
from row_programs import ROW_PROGRAMS

_INPUT_LAYOUTS = ("window", "odd window", "off by one", "every other", "transposed")


@functools.cache
def _program(name):
    return Program(ROW_PROGRAMS[name].text)


def _bits(results):
    return [each.tobytes() for each in results]


@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_every_layout_gives_the_same_bits(name):
    program = _program(name)
    for number, sizes in enumerate(ROW_PROGRAMS[name].sizes):
        _, wanted = program.run(sizes, twice=True)
        other = _INPUT_LAYOUTS[number % len(_INPUT_LAYOUTS)]
        for inputs, outputs in [("window", "window"), (other, "contiguous"), ("contiguous", other)]:
            _, results = program.run(sizes, inputs=inputs, outputs=outputs)
            assert _bits(results) == _bits(wanted), (sizes, inputs, outputs)
    for layout in (each for each in LAYOUTS if each.startswith("repeated")):
        program.run(ROW_PROGRAMS[name].sizes[1], inputs=layout)
    if name == "along rows":
        _check_that_bits_do_not_depend_on_the_other_rows(program, 0, [(700, 100), (40, 4096), (300, 16400)])
    if name == "down columns":
        _check_that_bits_do_not_depend_on_the_other_rows(program, 1, [(100, 1000), (300, 33000)])


def _check_that_bits_do_not_depend_on_the_other_rows(program, axis, shapes):
    """The last shape has too many bands for CTAs to share them, and its first rows alone are shared."""
    for m, n in shapes:
        (x, g), wanted = program.run({"M": m, "N": n})
        for count in (1, 8):
            first = functools.partial(np.take, indices=range(count), axis=axis)
            sizes = dict(zip("MN", first(x).shape, strict=True))
            _, results = program.run(sizes, given={0: first(x), 1: g[: sizes["N"]]})
            assert _bits(results) == _bits(map(first, wanted)), (m, n, count)


@default_backend_only
def test_one_long_row():
    """All the CTAs share it, on two streams at once. Past 2^31 elements, positions take 64 bits."""
    kernel = _program("a whole tensor").kernel
    x = torch.randint(-1, 2, (4099, 8192), dtype=torch.bfloat16, device=DEVICE)
    x[4000, 77] = 2
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(kernel(x))
    torch.cuda.synchronize()
    wanted = x.sum(dtype=torch.float64).item(), 4000 * 8192 + 77
    assert {(total.item(), at.item()) for total, at in results} == {wanted}

    m, n = 2**16 + 1, 2**15
    memory = torch.zeros(m + n - 1, dtype=torch.bfloat16, device=DEVICE)
    memory[0], memory[-1] = 1, 2
    total, at = kernel(memory.as_strided((m, n), (1, 1)))
    assert (total.item(), at.item()) == (3, m * n - 1)

"""Results that are contiguous along M."""

import pytest
from harness import Program
from transposed_stores import CASES


@pytest.mark.parametrize("name", CASES)
def test_any_layout(name):
    text, sizes, schedule = CASES[name]
    program = Program(text, schedule=schedule)
    program.run(sizes, twice=True)
    program.run({name: 5 * size for name, size in sizes.items()})
    for layout in ("window", "odd window", "transposed"):
        program.run(sizes, outputs=layout)

"""Reductions down the columns that feed back."""

import pytest
from column_reductions import CASES
from harness import Program, default_backend_only


@default_backend_only
@pytest.mark.parametrize("name", CASES)
def test_cases(name: str) -> None:
    text, sizes, schedule = CASES[name]
    program = Program(text, schedule=schedule)
    program.run(sizes, twice=True)
    program.run(sizes | {"R": 41, "N": 19 * sizes["N"]}, twice=True)

"""Parses and runs a piece of inline PTX."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from . import arithmetic, tensor_cores, tensor_memory, transfers  # noqa: F401 (they add their instructions)
from .instructions import Operands, find
from .machine import LANES

_DTYPES = {"f": np.float32, "b": np.bool_, "r": np.uint32, "l": np.uint64}
_NAME = r"[^\s,{}\[\]]+"


def _operands(text):
    """Names and numbers, in nested lists where there are braces or brackets."""
    stack = [[]]
    for token in re.findall(rf"[{{}}\[\]]|{_NAME}", text):
        if token in "{[":
            stack.append([])
        elif token in "}]":
            inner = stack.pop()
            stack[-1].append(inner)
        else:
            stack[-1].append(token.removeprefix("_|"))
    return stack[0]


@dataclass
class Asm:
    """Its only label, if it has one, is at its start."""

    statements: list
    results: list  # their dtypes
    tied: int

    @staticmethod
    @functools.cache
    def of(text, constraints):
        statements = []
        for line in re.sub(r"^\{|; \}$|AGAIN:", "", text).split(";"):
            negated, guard, opcode, rest = re.match(r"\s*(?:@(!?)(\S+) )?(\S*)(.*)", line).groups()
            if opcode not in ("", ".reg"):
                statements.append((guard, bool(negated), opcode, find(opcode), _operands(rest)))
        kinds = constraints.split(",")
        results = [_DTYPES[kind[1]] for kind in kinds if kind.startswith("=")]
        return Asm(statements, results, sum(kind.isdigit() for kind in kinds))

    def run(self, warp, mask, values):
        first = [*values[: self.tied], *(np.zeros(LANES, dtype) for dtype in self.results[self.tied :])]
        registers = {f"${i}": value for i, value in enumerate([*first, *values])}
        while (yield from self._once(warp, mask, registers)):
            yield
        warp.gpu.progress += 1
        found = (registers[f"${i}"] for i in range(len(self.results)))
        return [arithmetic.as_type(value, dtype) for value, dtype in zip(found, self.results, strict=True)]

    def _once(self, warp, mask, registers):
        """Returns whether it branches back."""
        for guard, negated, opcode, instruction, names in self.statements:
            active = mask if guard is None else mask & (registers[guard] ^ negated)
            if not active.any():
                continue
            if opcode == "bra":
                return True
            yield from instruction(Operands(warp, active, guard is not None, opcode, names, registers)) or ()
        return False

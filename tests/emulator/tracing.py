"""Traces a printed kernel with the real device code, and turns the MLIR into Python that runs one warp.

A register is a NumPy array with a value for each lane. Integers are unsigned. The function is a generator,
which yields whenever the warp has to wait.
"""

import functools
import itertools
from unittest import mock

import numpy as np
from cutlass._mlir import ir
from fgc.backends.cutedsl.core import dsl
from fgc.backends.targets import TARGETS

from .machine import LANES, SHARED_START, signed
from .statements import Asm

DTYPES = {"f32": np.float32, "i1": np.bool_, "i32": np.uint32, "i64": np.uint64}


def _on_signed(function):
    return lambda a, b: function(signed(a), signed(b)).astype(a.dtype)


def _unordered(compare):
    return lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)


def _multiply_extended(a, b):
    product = a.astype(object) * b.astype(object)
    return a * b, (product >> 8 * a.itemsize).astype(a.dtype)


_FUNCTIONS = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrui": np.right_shift,
    "shrsi": _on_signed(np.right_shift),
    "divui": np.floor_divide,
    "remui": np.remainder,
    "divsi": _on_signed(lambda a, b: (a - np.fmod(a, b)) // b),
    "remsi": _on_signed(np.fmod),
    "remf": np.fmod,
    "minui": np.minimum,
    "maxui": np.maximum,
    "minsi": _on_signed(np.minimum),
    "maxsi": _on_signed(np.maximum),
    "mului_extended": _multiply_extended,
    "select": np.where,
    "absf": np.abs,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
}
_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)
_FLOAT_TESTS = (np.equal, *_ORDERS[2:], *_ORDERS[:2], lambda a, b: (a < b) | (a > b))
_PREDICATES = {  # by MLIR's numbers
    "cmpi": [
        *(np.equal, np.not_equal),
        *(lambda a, b, order=order: order(signed(a), signed(b)) for order in _ORDERS),
        *_ORDERS,
    ],
    "cmpf": [None, *_FLOAT_TESTS, None, *map(_unordered, _FLOAT_TESTS)],
}
_CONVERSIONS = {
    **dict.fromkeys(("extui", "trunci"), lambda x, to: x.astype(to)),
    **dict.fromkeys(("extsi", "sitofp"), lambda x, to: signed(x).astype(to)),
    "bitcast": lambda x, to: x.view(to),
}


class _Parameter:
    """A tensor map's address is its offset in the parameter."""

    def word(self, index):
        return dsl.compute("ld.param.u64 $0, [$1];", "i64", dsl.wide(index) * 8)

    def address(self, offset):
        return dsl.constant(offset, "i64")


def _merged(mask, chosen, others):
    return [np.where(mask, a, b) for a, b in zip(chosen, others, strict=True)]


class _Writer:
    def __init__(self):
        self.lines, self.names, self.numbers = [], {}, itertools.count()
        self.scope = {"merged": _merged, "signed": signed}

    def fresh(self):
        return f"v{next(self.numbers)}"

    def constant(self, thing):
        self.scope[name := self.fresh()] = thing
        return name

    def listed(self, values):
        return f"[{', '.join(self.names.setdefault(value, self.fresh()) for value in values)}]"

    def emit(self, depth, *lines):
        self.lines += (" " * depth + line for line in lines)

    def block(self, block, depth, mask):
        """Returns the operands of its terminator."""
        for view in block.operations:
            op = view.operation
            if op.name in ("scf.yield", "scf.condition"):
                return list(op.operands)
            getattr(self, op.name.replace(".", "_"), self.pure)(op, depth, mask)
        return []

    def pure(self, op, depth, mask):
        name, to = op.name.split(".")[1], DTYPES[str(op.results[0].type)]
        if name in _CONVERSIONS:
            function = functools.partial(_CONVERSIONS[name], to=to)
        else:
            function = _FUNCTIONS.get(name) or _PREDICATES[name][op.attributes["predicate"].value]
        call = f"{self.constant(function)}({self.listed(op.operands)[1:-1]})"
        self.emit(depth, f"{self.listed(op.results)[1:-1]} = {call}")

    def arith_constant(self, op, depth, mask):
        lanes = np.full(LANES, op.attributes["value"].value).astype(DTYPES[str(op.results[0].type)])
        self.names[op.results[0]] = self.constant(lanes)

    def llvm_extractvalue(self, op, depth, mask):
        self.names[op.results[0]] = f"{self.names[op.operands[0]]}[{op.attributes['position'][0]}]"

    def llvm_inline_asm(self, op, depth, mask):
        asm = Asm.of(op.attributes["asm_string"].value, op.attributes["constraints"].value)
        call = f"yield from {self.constant(asm)}.run(warp, {mask}, {self.listed(op.operands)})"
        results = self.listed(op.results)
        self.emit(depth, f"{results[1:-1] if len(asm.results) > 1 else results} = {call}")

    def scf_if(self, op, depth, mask):
        condition, results = self.names[op.operands[0]], self.listed(op.results)
        self.emit(depth, f"{(done := self.fresh())} = None")
        for region, sign in zip(op.regions, ("", "~"), strict=True):
            for block in region.blocks:
                self.emit(depth, f"if ({(own := self.fresh())} := {mask} & {sign}{condition}).any():")
                given = self.listed(self.block(block, depth + 1, own))
                self.emit(depth + 1, f"{done} = merged({own}, {given}, {done} or {given})")
        self.emit(depth, f"{results} = {done} or []")

    def scf_for(self, op, depth, mask):
        (body,), own = op.regions[0].blocks, self.fresh()
        start, stop, step = (self.names[each] for each in list(op.operands)[:3])
        count, carried = self.listed([body.arguments[0]])[1:-1], self.listed(list(body.arguments)[1:])
        self.emit(depth, f"{count}, {own}, {carried} = {start}, {mask}, {self.listed(list(op.operands)[3:])}")
        self.emit(depth, f"while ({own} := {own} & (signed({count}) < signed({stop}))).any():")
        given = self.listed(self.block(body, depth + 1, own))
        self.emit(depth + 1, f"{count}, {carried} = {count} + {step}, merged({own}, {given}, {carried})")
        self.emit(depth, f"{self.listed(op.results)} = {carried}")

    def scf_while(self, op, depth, mask):
        (before,), (after,) = (region.blocks for region in op.regions)
        own, state, results = self.fresh(), self.listed(before.arguments), self.listed(op.results)
        self.emit(
            depth, f"{own} = {mask}", f"{results} = {state} = {self.listed(op.operands)}", "while True:"
        )
        again, *given = self.block(before, depth + 1, own)
        self.emit(
            depth + 1,
            f"{self.listed(after.arguments)} = {results} = merged({own}, {self.listed(given)}, {results})",
            f"if not ({own} := {own} & {self.names[again]}).any(): break",
        )
        given = self.listed(self.block(after, depth + 1, own))
        self.emit(depth + 1, f"{state} = {given}")


@functools.lru_cache(maxsize=64)
def warp_function(source, arch):
    exec(source, printed := {})
    dynamic_shared = mock.Mock()
    dynamic_shared.toint().ir_value = lambda: dsl.as_value(SHARED_START).handle
    writer = _Writer()
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        dsl._TARGET.set(TARGETS[arch])
        with (
            ir.InsertionPoint(module.body),
            mock.patch.object(dsl.cute.arch, "get_dyn_smem", return_value=dynamic_shared),
        ):
            printed["kernel"](_Parameter())
        module.operation.verify()
        writer.block(module.body, 1, "mask")
    exec("\n".join(["def run(warp, mask):", *writer.lines]), writer.scope)
    return writer.scope["run"]

"""Verification of a whole module, with located errors."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from .diagnostics import error, located
from .ops import BodyOp, Function, Op
from .types import ValueType


def verify(module: ModuleOp) -> None:
    """Raises CompileError at the first op that is not valid."""
    _check_structure(module.body.block, set())
    names: set[str] = set()
    for function in module.ops:
        ops = [op for op in function.walk() if isinstance(op, Op)]
        for op in ops:
            with located(op):
                op.check_signature()
        for op in ops:
            with located(op):
                op.check()
        assert isinstance(function, Function)
        if function.sym_name in names:
            raise error(function, f"@{function.sym_name} is defined twice")
        names.add(function.sym_name)


def _check_structure(block: Block, visible: set[SSAValue]) -> None:
    """Checks what the parser guarantees but a pass may break: known ops and types, and order."""
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in block.ops:
        if not isinstance(op, Op):
            raise error(op, f"{op.name} is not an fgc op")
        if not visible.issuperset(op.operands):
            raise error(op, f"{op.name} uses a value that is not defined before it")
        for value in op.body.args if isinstance(op, BodyOp) else op.results:
            if not isinstance(value.type, ValueType):
                raise error(op, f"{value.type} is not an fgc type")
        if isinstance(op, BodyOp):
            _check_structure(op.body, visible)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)

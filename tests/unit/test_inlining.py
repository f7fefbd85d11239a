"""`epi.call`."""

import time

import numpy as np
import pytest
from fgc.compiler import CompileError, interpret, parse, print_ir
from fgc.compiler.syntax.parser import entry_function

HELPERS = """
epi.func @halves(%v: tensor<M x 2*N x f32>, %scale: f32) attributes {bounds = {M = 100}} {
  %a, %b = epi.split %v {axis = 1}
  %n = epi.dim {value = N}
  %scaled = epi.mul %b, %scale
  %c = epi.add %scaled, %n
  epi.return %a, %c
}
epi.func @same(%p: tensor<N x N x f32>) {
  epi.return %p
}"""


def program(body):
    return "epi.func @f(%x: tensor<N x M x f32>) {{\n{}\n}}{}".format(body.replace("; ", "\n"), HELPERS)


def test_a_callee_s_sizes_and_conditions_become_the_caller_s():
    text = program(
        '%a, %b = epi.call %x, 2.0 {callee = "halves"}; %c, %d = epi.call %b, 3.0 {callee = "halves"}; '
        '%s = epi.slice %x {axis = 1, start = 0, stop = N}; %t = epi.call %s {callee = "same"}; '
        "epi.return %a, %d, %t"
    )
    module, x = parse(text), np.arange(16, dtype=np.float32).reshape(2, 8)
    assert print_ir(parse(printed := print_ir(module))) == printed
    a, d, t = interpret(module, x, entry="f")
    np.testing.assert_equal([a, d, t], [x[:, :4], (x[:, 6:] * 2 + 4) * 3 + 2, x[:, :2]])
    facts = entry_function(module).facts
    assert (list(map(str, facts.exact)), facts.bounds) == (["M/4"], {"N": 100})
    assert entry_function(module, "same").sym_name == "same"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('%y = epi.call %x {callee = "f"}', "cannot be recursive: @f calls @f"),
        ('%y = epi.call %x {callee = "g"}', "has no function @g"),
        ("%y = epi.call %x", "needs the attribute 'callee'"),
        ('%y = epi.call %x {callee = "halves"}', "@halves takes 2 operands, not 1"),
        ('%y = epi.call %x, 1.0 {callee = "halves"}', "@halves gives 2 results, not 1"),
        ('%y, %z = epi.call %x, 1 {callee = "halves"}', "%scale of @halves needs f32, not i32"),
        ('%y = epi.call %x {callee = "same"}', "%p of @same needs tensor<N x N x f32> here, not"),
        ('%y, %z = epi.call %x, 1.0 {callee = "halves"} : f32, f32', "this call gives tensor<N x M/2 x f32>"),
    ],
)
def test_mistakes_are_located_at_the_call(body, message):
    with pytest.raises(CompileError, match=rf"<input>:2:\d+: error: .*{message}"):
        parse(program(f"{body}; epi.return %y"))


def chain(length, last):
    """Each function calls the next twice."""
    texts = (
        f'epi.func @f{i}(%x: tensor<N x f32>) {{\n%y = epi.call %x {{callee = "f{i + 1}"}}\n'
        f'%z = epi.call %y {{callee = "f{i + 1}"}}\nepi.return %z\n}}\n'
        for i in range(length)
    )
    return "".join(texts) + f"epi.func @f{length}(%x: tensor<N x f32>) {{\n%y = {last}\nepi.return %y\n}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain(2, 'epi.call %x {callee = "f1"}'), "@f1 calls @f2 calls @f1"),
        (chain(30, "epi.neg %x"), "inline at most 10,000 ops"),
        (chain(2000, "epi.neg %x"), "calls nest at most 32 deep"),
    ],
    ids=["cycle", "doubling", "deep"],
)
def test_inlining_has_limits(text, message):
    start = time.process_time()
    with pytest.raises(CompileError, match=message):
        parse(text)
    assert time.process_time() - start < 10

import random
from pathlib import Path
from typing import ClassVar

import pytest
from fgc.compiler import CompileError, parse, print_ir, run_pipeline
from fgc.compiler.syntax import parser
from fgc.compiler.syntax.parser import entry_function
from fgc.dialects import epi
from fgc.dialects.core.attributes import get_attr, set_attr
from fgc.dialects.core.dims import Dim
from fgc.dialects.core.kinds import Kind
from fgc.dialects.core.ops import STRING, BodyOp, Function, PlainOp
from fgc.dialects.core.types import Element

EXAMPLE = (Path(__file__).parents[2] / "examples" / "swiglu_quant.mlir").read_text()


def function(body, arguments="%v0: tensor<N x f32>"):
    return f"epi.func @f({arguments}) {{\n{body}\n}}\n"


def chain(length):
    body = "".join(f"%v{i + 1} = epi.neg %v{i}\n" for i in range(length - 1))
    return function(f"{body}epi.return %v{length - 1}")


def test_a_diagnostic_shows_the_line_and_a_caret():
    with pytest.raises(CompileError) as caught:
        parse(function("\t%y = epi.neg %z"), "a.mlir")
    assert str(caught.value) == "a.mlir:2:15: error: %z is not defined\n\t%y = epi.neg %z\n\t             ^"


def test_a_long_line_is_cut_around_the_caret():
    with pytest.raises(CompileError) as caught:
        parse(function("epi.return " + "%v0, " * 200 + "%z" + ", %v0" * 200))
    _, line, caret = str(caught.value).split("\n")
    assert (len(line), line[len(caret) - 1 :][:2]) == (200, "%z")


def test_files_as_editors_save_them(tmp_path):
    path = tmp_path / "saved.mlir"
    path.write_bytes(
        b"\xef\xbb\xbf// caf\xe9 {\n" + EXAMPLE.replace("  ", "\t").replace("\n", "\r\n").encode().strip()
    )
    assert (
        print_ir(parse(path))
        == print_ir(parse("\ufeff" + EXAMPLE.replace("\n", "\r\n")))
        == print_ir(parse(EXAMPLE))
    )


def test_a_missing_file(tmp_path):
    with pytest.raises(CompileError, match=r"cannot read .*absent"):
        parse(tmp_path / "absent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "//" + "é" * (2 << 20), "at most 4 MB"),
        (lambda: chain(10_001), "at most 10,000 ops"),
        (lambda: function("", f"%x: tensor<{'(' * 9999}N{')' * 9999} x f32>"), "nest at most 64 deep"),
        (lambda: function(f"epi.return {'9' * 9999}"), "does not fit i64"),
        (
            lambda: function("", ", ".join(f"%x{i}: tensor<N{i}/2 x f32>" for i in range(65))),
            "at most 64 different",
        ),
        (
            lambda: function(
                "\n".join(f"%v{i + 1} = epi.concat %v{i}, %v{i} {{axis = 0}}" for i in range(99))
            ),
            "fit i64",
        ),
    ],
)
def test_limits(text, message):
    with pytest.raises(CompileError, match=message):
        parse(text())


def test_the_longest_function_passes_through():
    module = parse(chain(10_000))
    run_pipeline(module, "canonicalize")
    assert len(entry_function(module).body.ops) == 2


def test_the_deepest_dimension_round_trips():
    dim = "ceildiv(3*" * 62 + "N" + ", 2)" * 62
    assert dim in print_ir(parse(function("epi.return %y", f"%x: tensor<N x f32>, %y: tensor<{dim} x f32>")))


def test_damaged_text_gives_a_located_error_or_a_program():
    rng, refused = random.Random(0), 0
    for _ in range(400):
        at, start = rng.randrange(len(EXAMPLE)), rng.randrange(len(EXAMPLE))
        text = (
            EXAMPLE[:at]
            + EXAMPLE[start : start + rng.choice([0, 1, 9])]
            + EXAMPLE[at + rng.choice([1, 5, 999]) :]
        )
        try:
            parse(text)
        except CompileError as fault:
            assert fault.position is not None
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    "value",
    [
        0.1,
        -0.0,
        5e-324,
        1e22,
        float("-inf"),
        float("nan"),
        -(2**63),
        True,
        Element.i1,
        Dim.of("N") / 2,
        (),
        {"": {"x": (1,)}},
    ],
)
def test_attributes_round_trip(value, reprinted):
    assert repr(reprinted(value)) == repr(value)


def test_a_large_string_round_trips(reprinted):
    source = 'print("\\ // {é}")\r\n\0' * 6000
    assert reprinted(source) == source


@pytest.fixture
def reprinted(monkeypatch):
    """Takes a value through the text of an attribute that may hold anything."""
    monkeypatch.setitem(epi.FuncOp.attrs, "any", Kind("anything", lambda _: True).optional())

    def through_text(value):
        module = parse(function("epi.return %v0"))
        set_attr(entry_function(module), "any", value)
        return get_attr(entry_function(parse(print_ir(module))), "any")

    return through_text


def test_entry_picks_a_function():
    module = parse("epi.func @a() { epi.return 1 }\nepi.func @b() { epi.return 2 }")
    assert entry_function(module, "b").sym_name == "b"
    for entry, message in ((None, "pick an entry among @a, @b"), ("c", "no function @c; it has @a, @b")):
        with pytest.raises(CompileError, match=message):
            entry_function(module, entry)


def test_another_dialect_needs_no_parser_code(monkeypatch):
    class Func(Function):
        name = "toy.func"

    class Loop(BodyOp):
        name = "toy.loop"

    class Put(PlainOp):
        name = "toy.put"
        arity = 1
        attrs: ClassVar = {"to": STRING}

    classes = parser._op_classes() | {op.name: op for op in (Func, Loop, Put)}
    monkeypatch.setattr(parser, "_op_classes", lambda: classes)
    text = """toy.func @f(%x: f32) {
  toy.loop @l(%i: i32) {
    %y = epi.add %x, %i : f32
    toy.put %y {to = "out"}
  }
}
"""
    module = parse(text)
    run_pipeline(module, "decompose,canonicalize,cse")
    assert print_ir(module) == text
    with pytest.raises(CompileError, match="%y is not defined"):
        parse(text.replace("  }\n", '  }\n  toy.put %y {to = ""}\n'))

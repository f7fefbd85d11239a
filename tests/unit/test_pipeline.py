from dataclasses import dataclass
from typing import Literal

import pytest
from fgc.compiler import CompileError, parse, print_ir, run_pipeline
from fgc.compiler.driver.pipeline import parse_pipeline
from fgc.dialects.core.diagnostics import position_of
from fgc.dialects.epi import POINTWISE
from fgc.passes.registry import PASSES
from fgc.tools.opt import main
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern

PROGRAM = "epi.func @f(%x: f32) {\n  %y = epi.relu %x\n  epi.return %y\n}\n"
FAULTY = "epi.func @f() {\n  epi.return %y\n}\n"


@dataclass(frozen=True)
class Options(ModulePass):
    name = "options"
    tile_m: int | None = None
    label: str = ""
    on: bool = False
    ratio: float = 0.0
    mode: Literal["a", "b"] = "a"

    def apply(self, ctx, op):
        pass


@pytest.fixture(autouse=True)
def options_pass(monkeypatch):
    monkeypatch.setitem(PASSES, "options", Options)


def test_options():
    text = ' builtin.module( options{tile-m=1, label="a, b", on=true ratio=2},'
    text += " options{tile_m=none label=90 mode=b} )"
    assert parse_pipeline(text) == [Options(1, "a, b", True, 2.0), Options(label="90", mode="b")]
    assert parse_pipeline("") == parse_pipeline("builtin.module()") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cse,canonicalise", "1:5: error: unknown pass 'canonicalise'; did you mean canonicalize"),
        ("options{tile-m=true}", "must be an integer or none, not true"),
        ("options{on=1}", "must be true or false, not 1"),
        ("options{mode=c}", 'must be "a" or "b", not c'),
        ("options{on=true,on=true}", "given twice"),
        ("cse{x=1}", "cse has no option 'x'"),
        ("builtin.module(cse", "ends too soon"),
        ("cse,,cse", "1:5: error: the pipeline cannot be read"),
    ],
)
def test_faulty_pipelines(text, message):
    with pytest.raises(CompileError, match=message):
        parse_pipeline(text)


def test_a_users_own_pass():
    class ToSilu(RewritePattern):
        def match_and_rewrite(self, op, rewriter):
            if op.name == "epi.relu":
                rewriter.replace(op, POINTWISE["silu"].build(op.operands, location=op.location))

    class Swap(ModulePass):
        name = "swap"

        def apply(self, ctx, op):
            PatternRewriteWalker(ToSilu()).rewrite_module(op)

    module = parse(PROGRAM)
    run_pipeline(module, [Swap(), "decompose"])
    assert "epi.sigmoid %x" in print_ir(module)
    assert [position_of(op.location).line for op in module.ops.first.body.ops] == [2, 2, 3]


def test_a_pass_that_breaks_the_ir_is_named():
    class Loop(ModulePass):
        name = "loop"

        def apply(self, ctx, op):
            relu = op.ops.first.body.first_op
            relu.operands = relu.results

    with pytest.raises(
        CompileError, match=r"2:8: error: pass loop left invalid IR: .* not defined before it"
    ):
        run_pipeline(parse(PROGRAM), Loop())


@pytest.fixture
def opt(tmp_path, capsys):
    def run(text, *flags):
        (tmp_path / "in.mlir").write_text(text)
        return main([str(tmp_path / "in.mlir"), *flags]), *capsys.readouterr()

    return run


def test_split_input_keeps_line_numbers_and_goes_on(opt):
    status, out, err = opt("// -----\n".join([PROGRAM, FAULTY, PROGRAM]), "--split-input-file")
    assert (status, out.count("epi.relu")) == (1, 2)
    assert "in.mlir:7:14: error: %y is not defined" in err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("// expected-error @+2 {{not defined}}\n" + FAULTY, ""),
        (FAULTY + "// expected-error@-2 {{not defined}}", ""),
        (FAULTY.replace("%y", "%y // expected-error {{%y}}"), ""),
        (FAULTY.replace("%y", "%y\n// expected-error @above {{%y}}"), ""),
        (FAULTY, "unexpected error: %y is not defined"),
        ("// expected-error @+1 {{not defined}}\n" + FAULTY, "was not produced"),
        ("// expected-error @+2 {{other}}\n" + FAULTY, "was not produced"),
        ("// expected-error @below {{x}}\n" + PROGRAM, "was not produced"),
        ("// expected-error x\n" + PROGRAM, "an expectation is written"),
    ],
)
def test_verify_diagnostics(opt, text, complaint):
    status, _, err = opt(text, "--verify-diagnostics")
    assert (status, bool(err)) == (bool(complaint), bool(complaint))
    assert complaint in err


def test_output_flags(opt, tmp_path):
    status, out, err = opt(
        PROGRAM, "-p", "cse,decompose", "--print-ir-after-all", "-o", str(tmp_path / "out")
    )
    assert (status, out) == (0, "")
    assert (
        err.index("after cse") < err.index("epi.relu") < err.index("after decompose") < err.index("epi.max")
    )
    assert "epi.max" in (tmp_path / "out").read_text()
    assert "cannot write" in opt(PROGRAM, "-o", str(tmp_path))[2]
    assert "Options: tile-m, label" in opt("", "--list-passes")[1]

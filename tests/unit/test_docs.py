"""The README and docs/ against the code: their examples, their links and the paths that they name."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fgc.compiler import interpret, parse, print_ir, run_pipeline
from fgc.compiler.check import check
from fgc.compiler.driver.pipeline import registered_passes
from fgc.compiler.inputs import random_inputs
from fgc.dialects.registry import DIALECTS
from fgc.dialects.tile.attributes import SCHEDULE_CHOICES

ROOT = Path(__file__).parents[2]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
_BODY = r"((?:(?!```).*\n)*)```\n"
_BLOCK = re.compile(rf"^```\w*\n{_BODY}", re.MULTILINE)
_EXAMPLE = re.compile(rf"^```(sh|python)\n{_BODY}\n```(?:mlir|text|cpp)\n{_BODY}", re.MULTILINE)
_SOURCE_PATH = re.compile(
    r"`((?:runtime|dialects|backends|passes|compiler|frontends|tools|tests|benchmarks|examples)/[\w./]*)`"
)


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each block of code that its output follows, as (language, code, output)."""
    return _EXAMPLE.findall(text_of(page))


def prose(page):
    return _BLOCK.sub("", text_of(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the repository, as (file, anchor)."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A working directory that has the examples, and fgc's commands on the PATH."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@each_of([page for page in PAGES if examples(page)])
def test_examples_print_what_the_page_shows(page, checkout):
    for language, code, shown in examples(page):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        fails = "error:" in shown
        assert done.returncode == fails, f"{code}\n{done.stderr}"
        printed = done.stderr if fails else done.stdout
        # A line of dots may stand for nothing at all, so the space around it must not count.
        pattern = re.sub(r"\s*^ *\.\.\.$\s*", "...", shown, flags=re.MULTILINE)
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(pattern, printed, flags), f"{code}\n{printed}"


def test_the_example_pass_keeps_the_results_and_reaches_the_kernel(checkout):
    (code,) = (code for language, code, _ in examples(DOCS / "custom-passes.md") if language == "python")
    exec(code, names := {})
    original, rewritten = parse(Path("examples/softmax.mlir")), names["module"]
    args = random_inputs(original, {"M": 70, "N": 200, "K": 32})
    check(original, args, interpret(rewritten, *args), fast_math=True)  # which allows a reciprocal
    run_pipeline(rewritten, "compile")
    assert "scalar.recip" in print_ir(rewritten)
    assert "scalar.div" not in print_ir(rewritten)


@each_of(PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


@each_of(PAGES)
def test_source_paths_exist(page):
    assert not [path for path in _SOURCE_PATH.findall(prose(page)) if not (ROOT / path).exists()]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(docs/([\w-]+\.md)\)", text_of(README), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_every_pass_and_schedule_field_is_documented():
    assert not [name for name in registered_passes() if f"`{name}`" not in prose(DOCS / "passes.md")]
    assert not [name for name in SCHEDULE_CHOICES if f"`{name}`" not in prose(DOCS / "schedules.md")]


@pytest.mark.parametrize(("dialect", "page"), [("epi", "language.md"), ("tile", "ir.md"), ("evt", "evt.md")])
def test_every_op_is_documented(dialect, page):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose(DOCS / page)))))
    (ops,) = (each.operations for each in DIALECTS if each.name == dialect)
    assert not [op.name for op in ops if op.name.removeprefix(f"{dialect}.") not in words]

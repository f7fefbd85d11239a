"""Running the compilers that a build needs."""

import pytest
from fgc.backends import tool


def test_a_failure_shows_the_output():
    with pytest.raises(RuntimeError, match="sh failed:\nout\nerr"):
        tool.run_tool(["sh", "-c", "echo out; echo err >&2; exit 1"], "sh failed")


def test_a_tool_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(tool, "PATIENCE", 0.1)
    with pytest.raises(RuntimeError, match="sleep failed:\nit hung"):
        tool.run_tool(["sleep", "600"], "sleep failed")

"""Runs the compilers that a build needs."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

PATIENCE = 900.0
"""The seconds after which a compiler is taken to hang."""


def run_tool(command: Sequence[str | Path], failure: str, folder: str | None = None) -> None:
    """Raises RuntimeError, with `failure` and the tool's output, if the tool fails or hangs."""
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"{failure}:\nit hung, and was ended after {PATIENCE:.0f} s") from None
    if done.returncode:
        raise RuntimeError(f"{failure}:\n{done.stdout}{done.stderr}")

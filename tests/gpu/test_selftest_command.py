"""`fgc selftest` on this GPU."""

import subprocess
import sys

import pytest
from fgc.backends.targets import own_arch
from fgc.tools.selftest.cases import CASES
from under_test import GPU


@pytest.mark.skipif(GPU is None or own_arch(GPU) is None, reason="needs a GPU that fgc supports")
def test_every_case_passes():
    """Other tests may share the GPU, so the limit is generous."""
    command = [sys.executable, "-m", "fgc.tools.cli", "selftest", "--timeout=120"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(CASES)} passed, 0 failed, 0 skipped" in done.stdout
    assert done.stdout.count("% of roofline") == len(CASES)

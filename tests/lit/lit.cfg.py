"""Runs the `// RUN:` lines of each .mlir file with this environment's `fgc-opt` and `filecheck`."""

import os
import shutil
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).resolve().parents[2]

config.name = "fgc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(root / "tests" / "lit")
config.substitutions.append(("%examples", str(root / "examples")))
# `%join a b` prints the files as the parts of one input, so that one start of fgc-opt serves them all.
config.substitutions.append(("%join", """awk 'FNR == 1 && NR > 1 { print "// -----" } { print }'"""))
# lit's built-in diff starts an interpreter, and replaces PYTHONPATH for the rest of the test.
config.substitutions.append((r"(?<=\| )diff\b", shutil.which("diff") or "diff"))
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])

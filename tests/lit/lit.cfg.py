"""Runs the `// RUN:` lines of each .mlir file with this environment's `fgc-opt` and `filecheck`."""

import os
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
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])

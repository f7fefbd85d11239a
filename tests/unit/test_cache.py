"""The disk cache, with a stand-in for CuTeDSL that logs what it is asked to build."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fgc.backends.cutedsl import build as cutedsl
from fgc.backends.variant import Variant
from fgc.compiler import parse
from fgc.compiler.driver import build
from fgc.compiler.driver.cache import Entry, cache_directory
from fgc.compiler.driver.program import Program
from fgc.runtime import gpus

PROGRAM = (Path(__file__).parents[2] / "examples" / "bias_gelu.mlir").read_text()
COMPILE = """
import hashlib, json, os, pathlib, signal, sys
from fgc.backends.cutedsl import build
from fgc.compiler import compile

def build_cubins(sources, arch):
    print("built", len(sources))
    return [b".text.kernel_%s\\0" % hashlib.sha256(each.encode()).hexdigest().encode() for each in sources]

build.build_cubins = build_cubins
driver = sys.modules["fgc.compiler.driver.program"]
driver.lower = lambda *args, lower=driver.lower, **options: print("lowered") or lower(*args, **options)
if "KILL" in os.environ:
    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
kernel = compile(sys.argv[1], **json.loads(sys.argv[2]))
print("launches", kernel.launches, *{"cutlass", "numpy"} & set(sys.modules))
"""
COLD = "lowered\nbuilt 2\nlaunches 1 numpy\n"
CHANGED = "lowered\nbuilt 1\nlaunches 1 numpy\n"
CACHED = "launches 1\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(program=PROGRAM, options="{}", **environment):
    command = [sys.executable, "-c", COMPILE, program, options]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output


def test_location(monkeypatch, cache):
    assert cache_directory() == cache
    monkeypatch.delenv("FGC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert cache_directory() == Path("/elsewhere/fgc")


def test_an_entry_is_read_only_if_it_is_whole_and_in_its_own_place(cache):
    Entry("things", "a", 1).write(b"contents")
    (file,) = cache.glob("*/*")
    whole = file.read_bytes()
    assert (Entry("things", "a", 1).read(), Entry("things", "a", 2).read()) == (b"contents", None)
    Entry("things", "b").write(b"other")
    (other,) = set(cache.glob("*/*")) - {file}
    for damaged in (b"", whole[:-1], whole[:-1] + b"?", other.read_bytes()):
        file.write_bytes(damaged)
        assert Entry("things", "a", 1).read() is None


def test_a_cache_that_cannot_be_written_only_warns(cache):
    cache.write_text("a file")
    with pytest.warns(UserWarning, match="set FGC_CACHE_DIR"):
        assert Entry("things", "a").write(b"contents") == b"contents"


def test_only_what_changed_is_built():
    assert finish(start()) == COLD
    assert finish(start("// A comment.\n" + PROGRAM)) == CACHED
    assert finish(start(PROGRAM.replace("bf16", "f16"))) == CHANGED
    assert finish(start(options='{"fast_math": true}')) == CHANGED
    assert finish(start(options='{"schedule": {"stages": 2}}')) == CHANGED


def test_eight_processes_on_a_cold_cache(cache):
    assert all("launches 1" in output for output in map(finish, [start() for _ in range(8)]))
    assert len(list(cache.glob("*/*"))) == 5
    assert finish(start()) == CACHED


def test_truncated_files_are_rebuilt(cache):
    finish(start())
    for file in cache.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert [finish(start()), finish(start())] == [COLD, CACHED]


def test_a_build_killed_as_it_publishes_is_harmless(cache):
    with start(KILL="1") as killed:
        assert killed.wait() == -9
    assert {file.suffix for file in cache.glob("*/*")} == {".partial"}
    assert finish(start()) == COLD


@pytest.fixture
def cutedsl_key(monkeypatch):
    def key(driver=None):
        monkeypatch.setattr(gpus, "cuda_major", lambda: driver)
        monkeypatch.setattr(cutedsl, "_settings", cutedsl._settings.__wrapped__)
        found = cutedsl.fingerprint.__wrapped__()
        monkeypatch.setattr(cutedsl, "_settings", settings)
        return found

    settings = cutedsl._settings
    return key


def test_the_key_has_the_flavour_of_cutedsl_that_would_build(cutedsl_key, tmp_path, monkeypatch):
    before = {driver: cutedsl_key(driver) for driver in (None, 12, 13)}
    (folder := tmp_path / "nvidia_cutlass_dsl_libs_cu13-4.9.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: nvidia-cutlass-dsl-libs-cu13\nVersion: 4.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cutedsl_key(12) == before[12]
    assert before[13] != cutedsl_key(13) == cutedsl_key(None) != before[None]


def test_the_key_has_cutedsl_s_settings(cutedsl_key, monkeypatch):
    before = cutedsl_key()
    monkeypatch.setenv("CUTE_DSL_LIBS", "set by importing it")
    assert cutedsl_key() == before
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    assert cutedsl_key() != before


def test_threads_that_want_one_library_build_it_once(monkeypatch):
    builds, program = [], Program(parse(PROGRAM))
    lowered = program.lower(Variant())
    monkeypatch.setattr(Program, "lower_checked", lambda *_: lowered)
    monkeypatch.setattr(build, "build_library", lambda plan: builds.append(time.sleep(0.3)) or b"image")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(program.image, [Variant()] * 2)) == [b"image"] * 2
    assert len(builds) == 1

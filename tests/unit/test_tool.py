"""Running the compilers that a build needs."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from fgc.backends import tool
from fgc.backends.cutedsl import build as cutedsl
from fgc.backends.evt import build as evt
from mock_cuda import driver, gemm, library

PLAIN = Path(__file__).parents[2] / "examples" / "plain.mlir"


def test_a_failure_shows_the_output():
    with pytest.raises(RuntimeError, match="sh failed:\nout\nerr"):
        tool.run_tool(["sh", "-c", "echo out; echo err >&2; exit 1"], "sh failed")


def test_a_tool_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(tool, "PATIENCE", 0.1)
    with pytest.raises(RuntimeError, match="sleep failed:\nit hung"):
        tool.run_tool(["sleep", "600"], "sleep failed")


def test_a_tool_that_is_killed_says_so():
    with pytest.raises(RuntimeError, match=r"sh failed:\nits process was ended by signal 9 \(Killed\)"):
        tool.run_tool(["sh", "-c", "kill -9 $$"], "sh failed")


@pytest.fixture
def odd(tmp_path):
    """An empty folder for temporary files, whose name would break any command that held it."""
    (folder := tmp_path / 'it\'s a "$x", `y`; é').mkdir()
    return folder


def test_every_compiler_takes_an_odd_temporary_folder(odd, monkeypatch):
    driver()  # the mock outlives this test, so it must not be built there
    monkeypatch.setenv("TMPDIR", str(odd))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert cutedsl.build_cubins([cutedsl.COPY_SOURCE], "sm_90a")[0].startswith(b"\x7fELF")
    assert library(gemm(name="odd")).signature.name == "odd"
    try:
        evt.fingerprint()
    except RuntimeError as missing:
        pytest.skip(str(missing))
    assert b"nothing" in evt.build_object("__global__ void nothing() {}", "sm_90a")
    assert not any(odd.iterdir())


def soon(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture
def start(tmp_path, odd):
    """Starts Python with a gcc that starts a process of its own and never ends. Gives that process too."""
    (gcc := tmp_path / "gcc").write_text('#!/bin/sh\nsleep 600 &\necho $! >"$NOTE"\nwait\n')
    gcc.chmod(0o755)
    note = tmp_path / "note"
    variables = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "TMPDIR": odd,
        "NOTE": note,
        "FGC_CACHE_DIR": tmp_path / "c",
    }

    def started(*arguments):
        options = {"env": os.environ | variables, "stderr": subprocess.PIPE, "process_group": 0}
        process = subprocess.Popen([sys.executable, *arguments], preexec_fn=as_in_a_terminal, **options)
        return process, int(soon(lambda: note.exists() and note.read_text()))

    return started


def as_in_a_terminal():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


IN_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from fgc.backends.tool import run_tool
with ThreadPoolExecutor() as pool:
    pool.submit(run_tool, ["gcc"], "gcc failed").result()
"""


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
        (os.killpg, signal.SIGINT),
    ],
)
def test_a_program_that_is_ended_leaves_no_process_and_no_folder(start, odd, send, number):
    process, grandchild = start("-c", IN_A_THREAD)
    with process:
        assert any(odd.iterdir())
        send(process.pid, number)
        assert process.wait(60) == -number
    assert soon(lambda: not is_running(grandchild) and not any(odd.iterdir()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_fgc_clears_up_before_it_ends_quietly(start, odd, tmp_path, number):
    process, grandchild = start("-m", "fgc.tools.cli", "build", PLAIN, "-o", tmp_path / "out")
    process.send_signal(number)
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 128 + number)
    assert not any(odd.iterdir())
    assert soon(lambda: not is_running(grandchild))


SIGNALLED_THREAD = """
import os, pathlib, signal, sys, threading, time
from fgc.backends.tool import run_tool
from fgc.tools.exits import interruptibly

def signal_this_thread():
    while not pathlib.Path(os.environ["NOTE"]).exists():
        time.sleep(0.05)
    time.sleep(0.3)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

threading.Thread(target=signal_this_thread).start()
sys.exit(interruptibly(lambda: run_tool(["gcc"], "gcc failed")))
"""


def test_a_signal_that_another_thread_takes_ends_the_main_thread_s_wait(start):
    process, grandchild = start("-c", SIGNALLED_THREAD)
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 128 + signal.SIGTERM)
    assert soon(lambda: not is_running(grandchild))


INTERRUPTED_IMPORT = """
import importlib, signal, sys

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name == "xdsl" and how == "dropped":
            Finalized()
        elif name == "xdsl":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise (ImportError if how == "converted" else KeyboardInterrupt) from None

how, module = sys.argv.pop(1), sys.argv.pop(1)
sys.meta_path.insert(0, Finder())
sys.exit(importlib.import_module(f"fgc.tools.{module}").main())
"""


@pytest.mark.parametrize("how", ["raised", "converted", "dropped"])
@pytest.mark.parametrize("command", [["cli", "explain"], ["opt"]])
def test_ctrl_c_during_the_imports_is_quiet(how, command):
    arguments = [sys.executable, "-c", INTERRUPTED_IMPORT, how, *command, PLAIN]
    done = subprocess.run(arguments, capture_output=True, preexec_fn=as_in_a_terminal)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")

"""Runs the compilers that a build needs, each in a temporary folder that does not outlive this process."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

PATIENCE = 900.0
"""The seconds after which a compiler is taken to hang."""

_running: set[int] = set()  # process groups
_stopping = threading.Event()


def run_tool(
    command: Sequence[str | Path],
    failure: str,
    files: Mapping[str, bytes | Path] | None = None,
    outputs: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> list[bytes]:
    """Runs a tool in a folder that holds `files`, and gives the files named in `outputs`. A path is linked.

    The tool sees only relative names, for its own temporary files too, because compilers put paths into shell
    commands and option strings. Raises RuntimeError, with `failure` and the tool's output, if it fails.
    """
    with (
        tempfile.TemporaryDirectory(prefix="fgc-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        _watched(folder) as (group, lifeline),
    ):
        for name, contents in (files or {}).items():
            path = Path(folder, name)
            path.symlink_to(contents) if isinstance(contents, Path) else path.write_bytes(contents)
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**(os.environ if environment is None else environment), "TMPDIR": "."},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=group,
            pass_fds=[lifeline],
        )
        if (fault := _outcome(process, group)) is not None:
            log.seek(0)
            raise RuntimeError(f"{failure}:\n{log.read()}{fault}")
        return [Path(folder, name).read_bytes() for name in outputs]


def how_it_ended(returncode: int) -> str:
    """For a process that a signal ended."""
    cause = ", as happens when memory runs out" if -returncode == signal.SIGKILL else ""
    return f"its process was ended by signal {-returncode} ({signal.strsignal(-returncode)}){cause}"


def stop_tools() -> None:
    """For a program that is exiting. Ends the tools of every thread, and any that start later."""
    _stopping.set()
    for group in list(_running):
        _kill(group)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _outcome(process: "subprocess.Popen[bytes]", group: int) -> str | None:
    """None for success. Otherwise, what the tool's own output does not say."""
    hung = threading.Event()
    timer = threading.Timer(PATIENCE, lambda: (hung.set(), _kill(group)))
    timer.daemon = True
    try:
        timer.start()
        _running.add(group)
        if not _stopping.is_set():
            process.wait()
    finally:
        timer.cancel()
        _running.discard(group)
        _kill(group)
        returncode = process.wait()
    if hung.is_set():
        return f"it hung, and was ended after {PATIENCE:.0f} s"
    return None if returncode == 0 else how_it_ended(returncode) if returncode < 0 else ""


@contextlib.contextmanager
def _watched(folder: str) -> Iterator[tuple[int, int]]:
    """Gives a process group for a tool and all that it starts, and a descriptor for them to hold open.

    A library cannot handle its caller's signals, and nothing handles SIGKILL. So three shells wait for the
    ends of pipes. The first stays in this process's group, and ends with it or at the terminal's Ctrl-C. The
    second then kills the tool's group. The third removes the folder once nobody holds the descriptor.
    """
    with contextlib.ExitStack() as stack:

        def shell(script: str, *arguments: str, **options: Any) -> "subprocess.Popen[Any]":
            command = ["/bin/sh", "-c", script, "fgc", *arguments]
            options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        waiting = "trap '' HUP INT TERM; read line"
        relay = shell("read line", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        sweeper = shell(
            f'{waiting}; command -p rm -rf -- "$1"', folder, stdin=subprocess.PIPE, process_group=0
        )
        assert sweeper.stdin
        lifeline = sweeper.stdin.fileno()
        killer = shell(f"{waiting}; kill -s KILL 0", stdin=relay.stdout, process_group=0, pass_fds=[lifeline])
        stack.callback(_kill, killer.pid)
        yield killer.pid, lifeline

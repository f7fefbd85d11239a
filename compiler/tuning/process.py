"""Starts the worker process, calls it, and kills it when it fails or hangs."""

import contextlib
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ...backends.tool import how_it_ended
from .data import Data

_SETUP_SECONDS, _EXIT_SECONDS = 300, 5


class Lost(RuntimeError):
    """The worker failed or hung. The next call starts another."""


class Worker:
    def __init__(self, device: int) -> None:
        self._device = device
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._data: Data | None = None

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(handle), str(self._device)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[handle], process_group=0)
        self._running = process, ours
        return ours

    def call(self, method: str, *arguments: object, seconds: float = _SETUP_SECONDS) -> Any:
        """Calls a method of the worker's `Session`. Raises Lost."""
        connection = self._running[1] if self._running else self._start()
        try:
            connection.send((method, arguments))
            done = connection.poll(seconds)
            result, fault = (
                connection.recv() if done else (None, f"it hung, and was ended after {seconds:.0f} s")
            )
        except (EOFError, OSError):
            result, fault = None, self._death()
        if fault:
            self.close()
            raise Lost(fault)
        return result

    def _death(self) -> str:
        assert self._running
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (returncode := self._running[0].wait(_EXIT_SECONDS)) < 0:
                return how_it_ended(returncode)
        return "its process died"

    def load(self, data: Data) -> bool:
        """Returns whether the worker lacked the data. No candidate is to blame if that fails."""
        if data == self._data:
            return False
        try:
            self.call("load", data)
        except Lost as fault:
            raise RuntimeError(f"cannot make tensors of these sizes on the GPU: {fault}") from None
        self._data = data
        return True

    def close(self) -> None:
        if self._running:
            (process, connection), self._running, self._data = self._running, None, None
            with process, connection:
                process.kill()

"""Ends a command quietly at Ctrl-C, SIGTERM or SIGHUP, with its workers stopped and its folders removed.

The commands import the compiler only under `interruptibly`, because that takes most of a short run.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..backends.tool import stop_tools

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[int] = []


def is_interrupted() -> bool:
    return bool(_received)


def interruptibly(command: Callable[[], int]) -> int:
    """The command's exit status, or 128 plus the number of the signal that ended it. For a whole process."""

    def interrupt(number: int, _frame: object) -> None:
        _received.append(number)
        if len(_received) > 1:  # the watchers of `run_tool` clear up
            os._exit(128 + _received[0])
        stop_tools()
        raise KeyboardInterrupt

    def unraisable(report: Any) -> None:
        """Python drops an exception that is raised in a finalizer, and imports run many."""
        if _received:
            os._exit(128 + _received[0])
        sys.__unraisablehook__(report)

    def watch(descriptor: int) -> None:
        """Python runs handlers in the main thread alone, which a signal does not always wake from a wait."""
        while numbers := os.read(descriptor, 1):
            if numbers[0] in handled:
                stop_tools()
        os.close(descriptor)

    handled = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup ignores one
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    threading.Thread(target=watch, args=[read_end], daemon=True).start()
    earlier = signal.set_wakeup_fd(write_end)
    try:
        sys.unraisablehook = unraisable
        for number in handled:
            signal.signal(number, interrupt)
        status = command()
    except BaseException:  # an extension module that is being imported turns it into another error
        if not _received:
            raise
        status = 1
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(earlier)
        os.close(write_end)
    return 128 + _received[0] if _received else status

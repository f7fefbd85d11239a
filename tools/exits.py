"""Ends a command quietly at Ctrl-C, SIGTERM or SIGHUP, with its workers stopped and its folders removed.

The commands import the compiler only under `interruptibly`, because that takes most of a short run.
"""

import os
import signal
import sys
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

    handled = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup ignores one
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
    return 128 + _received[0] if _received else status

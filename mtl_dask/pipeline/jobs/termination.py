"""SIGTERM as an exception, so that a run that is told to end cleans up and calls its hook."""

import signal
import sys
from types import FrameType


class Terminated(SystemExit):
    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)

    def __str__(self) -> str:
        return "the process was told to end (SIGTERM)"


def raise_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, frame: FrameType | None) -> None:
    # systemd signals every process of a service, and `schedule` passes its own signal on.
    # The second must not cut the cleaning short.
    error = sys.exception()
    while error is not None and not isinstance(error, Terminated):
        error = error.__context__
    if error is None:
        raise Terminated

"""Stop the main thread, wherever it waits, on what a background thread finds."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

#: A signal that is ignored by default, so that a late one does no harm.
_SIGNAL = signal.SIGURG


@contextmanager
def watching(look: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `look` every so often. What it raises is raised in the block, as Ctrl-C would be."""
    done, outer = threading.Event(), sys.exception()
    found: list[Exception] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        # Cleaning up after an error is left to finish. The signal comes again.
        if found and not done.is_set() and sys.exception() is outer:
            raise found[0]
        if callable(previous):
            previous(number, frame)

    def watch() -> None:
        while not done.wait(seconds):
            try:
                look()
            except Exception as error:
                found[:] = found or [error]
            if found:
                signal.pthread_kill(main, _SIGNAL)

    main, previous = threading.get_ident(), signal.signal(_SIGNAL, interrupt)
    try:
        threading.Thread(target=watch, name="mtl-dask watch", daemon=True).start()
        yield
    finally:
        done.set()
        signal.signal(_SIGNAL, previous)

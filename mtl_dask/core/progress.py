"""Long work reports here; whoever shows progress listens. By default nobody does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int], AbstractContextManager[Advance]]


def _nobody(description: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda steps: None)


_listener: ContextVar[Listener] = ContextVar("listener", default=_nobody)


def track(description: str, total: int) -> AbstractContextManager[Advance]:
    """Announce `total` steps of work. Call the result, from any thread, as they finish."""
    return _listener.get()(description, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def silenced() -> AbstractContextManager[None]:
    return listening(_nobody)


@contextmanager
def as_one(description: str) -> Iterator[None]:
    """Report all the work within as one piece, whose total is 0 since it is not known."""
    with track(description, 0) as advance, listening(lambda *_: nullcontext(advance)):
        yield

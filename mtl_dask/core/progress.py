"""Long work reports here; whoever shows progress listens. By default nobody does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Listener = Callable[[str, int], AbstractContextManager[Advance]]

_listener: ContextVar[Listener] = ContextVar(
    "listener", default=lambda description, total: nullcontext(lambda steps: None)
)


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

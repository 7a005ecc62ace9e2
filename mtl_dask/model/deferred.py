"""Parts of a model that few callers need, so that a fit does not wait for them."""

from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Deferred(Generic[Value]):
    """A value computed on first use. What it was computed from is then let go."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] | None = compute
        self._value: Value

    def get(self) -> Value:
        # Two threads may both compute it, and find the same value.
        if (compute := self._compute) is not None:
            self._value = compute()
            self._compute = None
        return self._value


def resolved(value: Value | Deferred[Value] | None) -> Value | None:
    return value.get() if isinstance(value, Deferred) else value

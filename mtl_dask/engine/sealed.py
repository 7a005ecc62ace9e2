"""A value that passes through the scheduler unopened."""

import pickle
import threading
import zlib
from typing import Any, Generic, TypeVar

import cloudpickle

Value = TypeVar("Value")


class Sealed(Generic[Value]):
    """Travels as compressed bytes, and is unpickled once in each process that opens it.

    Unpickling the parts of 100,000 chunks would hold up a scheduler's event loop for seconds.
    """

    def __init__(self, value: Any, packed: bytes | None = None) -> None:
        self._value, self._packed, self._lock = value, packed, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[None, bytes]]:
        self._packed = self._packed or zlib.compress(cloudpickle.dumps(self._value), 1)
        return type(self), (None, self._packed)

    def open(self) -> Value:
        with self._lock:
            if self._value is None and self._packed:
                self._value = pickle.loads(zlib.decompress(self._packed))
            return self._value

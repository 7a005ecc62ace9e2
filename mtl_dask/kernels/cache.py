"""numba's cache on disk, keyed on all the code and constants that a kernel is compiled from.

numba looks at the kernel's own file alone, so a change to what it inlines would go unnoticed.
"""

import fcntl
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache

_PACKAGE = __name__.partition(".")[0]
_CONSTANTS = (int, float, str, tuple, np.generic)


def enable_cache(dispatcher: Any) -> None:
    """Where no folder can be written to, the kernel is compiled in every process."""
    # Now, because an upgrade may replace the file before the kernel is first called.
    file_digest(dispatcher.py_func.__code__.co_filename)
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(dispatcher.py_func)


def awaits_compiling(dispatcher: Any) -> bool:
    """Whether a kernel has a cache, with nothing in it yet."""
    cache = getattr(dispatcher, "_cache", None)
    return isinstance(cache, _KernelCache) and not cache._cache_file._load_index()


@functools.cache
def file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _KernelCache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # The decorators' file holds the compiler's options.
        options = file_digest(str(Path(__file__).with_name("compilation.py")))
        sources = sorted({options, *_dependencies(self._py_func, set())})
        digest = hashlib.sha256("\n".join(sources).encode()).hexdigest()
        return super()._index_key(signature, codegen), digest

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # A full disk costs the next process time, and should not cost this one its result.
        with suppress(OSError), _locked(self.cache_path):
            super().save_overload(signature, compiled)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Two processes that saved different signatures at once would both take the next file name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no such locks.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _dependencies(function: Callable[..., Any], seen: set[Any]) -> Iterator[str]:
    """The digest of each file whose code a function reaches, and each constant that it reads."""
    seen.add(function)
    yield file_digest(function.__code__.co_filename)
    for name, value in _globals_used(function):
        # Kernels and intrinsics wrap their functions.
        called = getattr(value, "__wrapped__", value)
        if isinstance(value, _CONSTANTS):
            yield f"{name} = {value!r}"
        elif inspect.isfunction(called) and _is_ours(called.__module__) and called not in seen:
            yield from _dependencies(called, seen)


def _globals_used(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Both `name` and `module.name`."""
    names = set(_names(function.__code__))
    scopes = [function.__globals__]
    for value in map(function.__globals__.get, names):
        if isinstance(value, ModuleType) and _is_ours(value.__name__):
            scopes.append(vars(value))
    return ((name, scope[name]) for scope in scopes for name in names & scope.keys())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE

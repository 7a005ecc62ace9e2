"""Threads on this machine. Parallelism is ours or Dask's, so BLAS gets one thread under it."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import dask.config
import dask.system
import scipy.linalg  # noqa: F401  Loaded now so that the controller finds SciPy's own BLAS.
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_holders = 0
_limiter: Any = None


def in_worker_task() -> bool:
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")


def thread_count() -> int:
    """The cores to use here: Dask's `num_workers` setting, else all that are available."""
    if in_worker_task():
        return 1  # A worker's task has one core, and other tasks have the rest.
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread. The limit is process-wide, so the last holder lifts it."""
    global _holders, _limiter
    with _lock:
        if _holders == 0:
            _limiter = _controller().limit(limits=1, user_api="blas")
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limiter.restore_original_limits()


def thread_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` over all cores, in order, for functions that release the GIL."""
    if len(items) <= 1 or thread_count() == 1:
        return [function(item) for item in items]
    with serial_blas(), ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(function, items))


def slices(length: int, size: int) -> list[slice]:
    """Cut range(length) into the fewest slices of near-equal length no longer than `size`."""
    return even_slices(length, -(-length // max(size, 1)))


def even_slices(length: int, count: int) -> list[slice]:
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]

"""Wait for a cluster's tasks, but not for ever on workers that Dask has paused for memory."""

import os
import time
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import dask.config

from mtl_dask.errors import ClusterError, SettingsError

#: The key in Dask's settings under which a run gives its own `recovery_timeout`.
RECOVERY_TIMEOUT = "mtl-dask.recovery-timeout"
POLL_SECONDS = 1.0
_VARIABLE, _DEFAULT_SECONDS = "MTL_DASK_RECOVERY_TIMEOUT", 600


class PauseTimer:
    """Dask pauses a worker that is near its memory limit, and nothing may ever free that memory."""

    def __init__(self, client: Any) -> None:
        self._client, self._working = client, time.monotonic()

    def check(self) -> None:
        client, seconds = self._client, _recovery_seconds()
        running = client.sync(client.scheduler.ncores_running, callback_timeout=seconds)
        if running or not (paused := client.nthreads(callback_timeout=seconds)):
            self._working = time.monotonic()
        elif time.monotonic() - self._working > seconds:
            raise ClusterError(
                f"all {len(paused):,} worker(s) of {client.scheduler.address} have been paused "
                f"for lack of memory for {seconds:g} s: give them a higher memory_limit"
            )


def as_done(client: Any, futures: Sequence[Any]) -> Iterator[Any]:
    """Each future as it ends. The error of one that failed is raised."""
    done: SimpleQueue[Any] = SimpleQueue()
    for future in futures:
        future.add_done_callback(done.put)
    left, timer = len(futures), PauseTimer(client)
    while left:
        try:
            future = done.get(timeout=POLL_SECONDS)
        except Empty:
            timer.check()
            continue
        if future.status != "finished":
            future.result()
        left -= 1
        yield future


def wait(client: Any, futures: Sequence[Any]) -> None:
    for _ in as_done(client, futures):
        pass


def gather(client: Any, futures: Sequence[Any]) -> list[Any]:
    wait(client, futures)
    return list(client.gather(futures))


def _recovery_seconds() -> float:
    given = dask.config.get(RECOVERY_TIMEOUT, None) or os.environ.get(_VARIABLE)
    try:
        return float(given or _DEFAULT_SECONDS)
    except ValueError:
        raise SettingsError(f"{_VARIABLE} must be a number of seconds") from None

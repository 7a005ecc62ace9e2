"""Where work runs: on the current `distributed` client if there is one, else on threads."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from uuid import uuid4

import dask.base
import dask.threaded
from dask.callbacks import Callback
from dask.tokenize import normalize_token
from dask.typing import Key

from mtl_dask.core.progress import Advance
from mtl_dask.core.threads import in_worker_task, thread_count
from mtl_dask.engine.waiting import as_done

Value = TypeVar("Value")


class Graph(dict[Any, Any]):
    """Tasks that Dask need not hash, which would take it a millisecond for each part they read."""


normalize_token.register(Graph, lambda graph: uuid4().hex)


def current_client() -> Any:
    """The client that Dask itself would compute on, or None.

    A Dask task that gets one gives up its place on its worker. It is about to wait for other
    tasks, which might otherwise never find a free thread.
    """
    if "distributed" not in sys.modules:
        return None
    client = getattr(dask.base.get_scheduler(), "__self__", None)
    if client and in_worker_task():
        from distributed import secede

        # It has done so already, or runs in an executor that is not Dask's own.
        with suppress(KeyError, AttributeError):
            secede()
    return client


def parallelism(client: Any) -> int:
    """The number of tasks that run at once."""
    return max(1, sum(client.nthreads().values())) if client else thread_count()


def share(client: Any, value: Any) -> Any:
    """A future of a value that many tasks need, which then reaches each worker once.

    Scattered instead, as Dask advises, it would be lost with a worker, and the work with it.
    """
    return client.submit(identity, value, pure=False)


def identity(value: Value) -> Value:
    return value


def compute(
    graph: Mapping[Key, Any],
    outputs: Sequence[Key],
    client: Any,
    milestones: Mapping[Key, int],
    advance: Advance,
) -> list[Any]:
    """Compute the outputs, advancing by each milestone's steps as that task finishes."""
    if client is None:
        callback = Callback(posttask=lambda key, *_: advance(milestones.get(key, 0)))
        return list(dask.threaded.get(graph, list(outputs), callbacks=[callback._callback]))

    futures = client.get(Graph(graph), [*outputs, *milestones], sync=False)
    results, steps = futures[: len(outputs)], dict(milestones)
    for future in as_done(client, futures):
        advance(steps.pop(future.key, 0))
        # A held future would keep its result in the worker's memory.
        if future.key not in outputs:
            future.release()
    return list(client.gather(results))

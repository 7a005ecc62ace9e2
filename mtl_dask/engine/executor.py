"""Where work runs: on the current `distributed` client if there is one, else on threads."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

import dask.base
import dask.threaded
from dask.callbacks import Callback
from dask.tokenize import normalize_token
from dask.typing import Key

from mtl_dask.core.progress import Advance
from mtl_dask.core.threads import thread_count


class Graph(dict[Any, Any]):
    """Tasks that Dask need not hash, which would take it a millisecond for each part they read."""


normalize_token.register(Graph, lambda graph: uuid4().hex)


def current_client() -> Any:
    """The client that Dask itself would compute on, or None."""
    if "distributed" not in sys.modules:
        return None
    return getattr(dask.base.get_scheduler(), "__self__", None)


def parallelism(client: Any) -> int:
    """The number of tasks that run at once."""
    return max(1, sum(client.nthreads().values())) if client else thread_count()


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

    from distributed import as_completed

    futures = client.get(Graph(graph), [*outputs, *milestones], sync=False)
    results, watched = futures[: len(outputs)], as_completed(futures[len(outputs) :])
    del futures
    for future in watched:
        if future.status != "finished":
            future.result()
        advance(milestones[future.key])
        # A held future would keep its result in the worker's memory.
        if future.key not in outputs:
            future.release()
    return list(client.gather(results))

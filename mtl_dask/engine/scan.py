"""The one map-reduce: read each row once, summarise runs of blocks, merge the summaries."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import pairwise
from threading import Event
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from mtl_dask.core import progress
from mtl_dask.core.block import Block
from mtl_dask.core.threads import serial_blas, slices
from mtl_dask.engine import executor
from mtl_dask.engine.executor import Graph
from mtl_dask.engine.read_ahead import exceeds_memory, read_ahead
from mtl_dask.engine.retry import retrying
from mtl_dask.engine.sealed import Sealed
from mtl_dask.engine.source import Part, Source, Step, after_steps

Summary = TypeVar("Summary")
Summarise = Callable[[Iterator[Block]], Summary]

#: The most that one task reads on a cluster, and so the most that a lost worker has to redo.
RUN_BYTES = 2**31
#: The most that one task takes from a Dask collection, whose chunks it holds all at once.
HELD_BYTES = 2**26
FAN_IN = 4


def scan(
    source: Source,
    summarise: Summarise[Summary],
    merge: Callable[[Sequence[Summary]], Summary],
    description: str = "Reading",
) -> Summary:
    """Merge the summaries of all runs of blocks, in row order. `merge` runs at least once.

    Neither function may change its arguments, as a task can run twice. Arrays that `summarise`
    holds travel to each worker once. The same number of threads gives the same bits.
    """
    client = None if source.in_memory else executor.current_client()
    runs, ahead = plan_runs(source, client), exceeds_memory(source, client)
    with progress.track(description, len(source.parts)) as shown, _until_exit(shown) as advance:
        if len(runs) == 1 and client is None and not source.graph:
            return merge([_run((source.steps, summarise, Sealed(runs)), 0, None, advance, ahead)])
        # A callback cannot reach this process from a worker, so there whole runs are counted.
        graph, keys = run_graph(source, runs, summarise, None if client else advance, ahead)
        milestones = {key: len(run) for key, run in zip(keys, runs, strict=True) if client}
        root = add_reduction(graph, keys, merge)
        return executor.compute(graph, [root], client, milestones, advance)[0]


def plan_runs(source: Source, client: Any, limit: int | None = None) -> list[Sequence[Part]]:
    """Group consecutive parts into few runs of equal work, because each one costs a summary."""
    parts, threads = source.parts, executor.parallelism(client)
    if len(parts) <= 1:
        return [parts]
    sizes = np.array([max(part.nbytes, 1) for part in parts])
    limit = limit or (HELD_BYTES if source.graph else RUN_BYTES if client else sizes.sum())
    count = threads * int(np.ceil(sizes.sum() / (limit * threads)))
    if client and sizes.sum() > threads * HELD_BYTES:
        # Dask hands out tasks as workers free up only if there are over two for each thread.
        # Fewer it places at once, and mostly on the worker that has the job.
        count = max(count, 3 * threads)
    run_of_part = (np.cumsum(sizes) - sizes / 2) * count // sizes.sum()
    bounds = [0, *(np.flatnonzero(np.diff(run_of_part)) + 1), len(parts)]
    return [parts[start:stop] for start, stop in pairwise(bounds)]


def run_graph(
    source: Source,
    runs: Sequence[Sequence[Part]],
    summarise: Summarise[Any],
    advance: progress.Advance | None = None,
    ahead: bool = False,
) -> tuple[Graph, list[Any]]:
    """A graph with one task per run, and the keys of those tasks."""
    # Fresh keys, since a cluster would answer old keys from data that has changed since.
    token = uuid4().hex
    job = f"job-{token}"
    graph = Graph({**source.graph, job: DataNode(job, (source.steps, summarise, Sealed(runs)))})
    keys = [(f"scan-{token}", number) for number in range(len(runs))]
    for number, (key, run) in enumerate(zip(keys, runs, strict=True)):
        inputs = List(*(List(*map(TaskRef, part.inputs)) for part in run)) if source.graph else None
        graph[key] = Task(key, _run, TaskRef(job), number, inputs, advance, ahead)
    return graph, keys


def add_reduction(graph: dict[Key, Any], keys: Sequence[Any], merge: Callable[..., Any]) -> Key:
    """Add a tree of merges over the keys to a graph, and return its root."""
    name = f"merge-{uuid4().hex}"
    while True:
        groups = [keys[group] for group in slices(len(keys), FAN_IN)]
        keys = [(name, len(graph) + number) for number in range(len(groups))]
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, merge, List(*map(TaskRef, group)))
        if len(keys) == 1:
            return keys[0]


@contextmanager
def _until_exit(advance: progress.Advance) -> Iterator[progress.Advance]:
    """After an error or Ctrl-C, the other threads stop at their next part and read no further."""
    over = Event()

    def advance_or_stop(steps: int) -> None:
        if over.is_set():
            raise CancelledError
        advance(steps)

    try:
        yield advance_or_stop
    finally:
        over.set()


def _run(
    job: tuple[Sequence[Step], Summarise[Summary], Sealed[Sequence[Sequence[Part]]]],
    run: int,
    inputs: Sequence[Sequence[Any]] | None,
    advance: progress.Advance | None,
    ahead: bool,
) -> Summary:
    steps, summarise, runs = job

    def blocks() -> Iterator[Block]:
        for number, part in enumerate(runs.open()[run]):
            yield from part.read(*(inputs[number] if inputs else ()))
            if advance:
                advance(1)

    with serial_blas():
        return retrying(
            lambda: summarise(after_steps(read_ahead(blocks()) if ahead else blocks(), steps))
        )

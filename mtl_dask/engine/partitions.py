"""Values that stay where they were made, in this process or on workers, and are worked on there."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import dask.config

from mtl_dask.core import progress
from mtl_dask.core.block import Block
from mtl_dask.core.threads import serial_blas, thread_map
from mtl_dask.engine.executor import current_client, identity, share
from mtl_dask.engine.scan import Summarise, plan_runs, run_graph, scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.engine.waiting import as_done, gather

Value = TypeVar("Value")
Result = TypeVar("Result")

#: The most that is read for one partition, which a worker must hold whole.
RUN_BYTES = 2**27


@dataclass(frozen=True)
class Partitions(Generic[Value]):
    #: The values, or with a client, futures of them.
    parts: Sequence[Any]
    client: Any = None
    #: Applied to a part each time that it is used, so that the results take no lasting memory.
    steps: tuple[Callable[[Any], Any], ...] = ()

    @classmethod
    def of_runs(
        cls, source: Source, summarise: Summarise[Value], description: str
    ) -> "Partitions[Value]":
        """As `scan`, but each run's summary stays where it was made."""
        if source.in_memory or not (client := current_client()):
            return cls(scan(source, partial(_listed, summarise), chained, description))
        graph, keys = run_graph(source, plan_runs(source, client, RUN_BYTES), summarise)
        futures = client.get(graph, keys, sync=False)
        with progress.track(description, len(futures)) as advance:
            for _ in as_done(client, futures):
                advance(1)
        return cls(futures, client)

    def __len__(self) -> int:
        return len(self.parts)

    def view(self, step: Callable[[Value], Result]) -> "Partitions[Result]":
        """Each part after a step. Workers, whose memory is what runs out, do not keep it."""
        if self.client is None and not self.steps:
            return Partitions(self.map(step))
        return Partitions(self.parts, self.client, (*self.steps, step))

    def map(self, work: Callable[..., Result], *aligned: Sequence[Any]) -> list[Result]:
        """`work(part, *arguments)` for each part, with its own item of each aligned sequence."""
        run = partial(_work_on, self.steps, work)
        if self.client is None:
            return thread_map(lambda each: run(*each), list(zip(self.parts, *aligned, strict=True)))
        # Tables that every task needs travel in the graph, which Dask would warn of.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
            job = share(self.client, run)
            futures = self.client.map(_call, [job] * len(self), self.parts, *aligned, pure=False)
        return gather(self.client, futures)

    def gathered(self) -> list[Value]:
        return self.map(identity)


def _work_on(
    steps: Sequence[Callable[[Any], Any]], work: Callable[..., Result], part: Any, *arguments: Any
) -> Result:
    with serial_blas():
        for step in steps:
            part = step(part)
        return work(part, *arguments)


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(*arguments)


def _listed(summarise: Summarise[Result], blocks: Iterator[Block]) -> list[Result]:
    return [summarise(blocks)]

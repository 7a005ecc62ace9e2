"""Columns computed from each row, on threads or workers, as a stream of tables in row order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from mtl_dask.core import progress
from mtl_dask.core.block import BLOCK_BYTES, Block
from mtl_dask.core.threads import serial_blas
from mtl_dask.engine import executor
from mtl_dask.engine.retry import retrying
from mtl_dask.engine.source import Part, Source, Step, read_part
from mtl_dask.engine.waiting import gather
from mtl_dask.io.formats.writers import as_arrow

#: From a block to columns of the same length: NumPy, pandas or Arrow arrays.
Compute = Callable[[Block], Mapping[str, Any]]


#: A longer part, such as one huge compressed file, is streamed here so as not to be held whole.
HELD_ROWS = 2**23


@dataclass(frozen=True)
class _Job:
    steps: tuple[Step, ...]
    compute: Compute

    def stream(self, run: Sequence[Part], inputs: Sequence[Any]) -> Iterator[pa.Table]:
        for part in run:
            for block in read_part(part, inputs, self.steps):
                yield pa.table({name: as_arrow(v) for name, v in self.compute(block).items()})

    def run(self, run: Sequence[Part], inputs: Sequence[Any]) -> list[pa.Table]:
        with serial_blas():
            return retrying(lambda: list(self.stream(run, inputs)))


def computed_tables(source: Source, compute: Compute) -> Generator[pa.Table, None, None]:
    """The output in row order. Few runs are ahead of the writer, which bounds the memory."""
    client = None if source.in_memory else executor.current_client()
    job, width = _Job(source.steps, compute), executor.parallelism(client)
    ahead: deque[tuple[Callable[[], Iterable[pa.Table]], int]] = deque()
    with ExitStack() as stack:
        advance = stack.enter_context(progress.track("Scoring", len(source.parts)))
        submit: Callable[..., Any]
        if client:
            submit = partial(client.submit, _Job.run, executor.share(client, job), pure=False)
        else:
            pool: Any = stack.enter_context(ThreadPoolExecutor(width))
            submit = partial(pool.submit, job.run)

        def drain(to: int) -> Iterator[pa.Table]:
            while len(ahead) > to:
                result, parts = ahead.popleft()
                yield from result()
                advance(parts)

        for run in _runs(source):
            keys = run[0].inputs
            inputs = executor.compute(source.graph, keys, client, {}, advance) if keys else ()
            if max(part.rows or 0 for part in run) > HELD_ROWS:
                result: Any = partial(job.stream, run, inputs)
            else:
                result = partial(_result, client, submit(run, inputs))
            ahead.append((result, len(run)))
            yield from drain(2 * width)
        yield from drain(0)


def _runs(source: Source) -> Iterator[list[Part]]:
    """Small parts go together, so that each task is worth its cost."""
    run, nbytes = [], 0
    for part in source.parts:
        run.append(part)
        nbytes += part.nbytes
        if 4 * nbytes >= BLOCK_BYTES or source.graph or source.in_memory:
            yield run
            run, nbytes = [], 0
    if run:
        yield run


def _result(client: Any, future: Any) -> list[pa.Table]:
    return gather(client, [future])[0] if client else future.result()

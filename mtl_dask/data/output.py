"""Columns computed from each row, written in input order and published whole or not at all."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from mtl_dask import progress
from mtl_dask.block import BLOCK_BYTES, Block
from mtl_dask.data import executor
from mtl_dask.data.formats.listing import split_pattern, would_list
from mtl_dask.data.formats.writers import ZARR_FORMAT, as_arrow, write_zarr, writer_for
from mtl_dask.data.source import Part, Source, Step, read_part
from mtl_dask.disk import publish, staging
from mtl_dask.errors import DataError, StorageError
from mtl_dask.storage import Folder, Location
from mtl_dask.threads import serial_blas

#: From a block to columns of the same length: NumPy, pandas or Arrow arrays.
Compute = Callable[[Block], Mapping[str, Any]]

#: A longer part, such as one huge compressed file, is streamed here so as not to be held whole.
HELD_ROWS = 2**23


def require_apart(output: Folder, inputs: Iterable[Location]) -> None:
    """Refuse an output that is an input, holds one, or would be read as one the next time."""
    for location in inputs:
        place = Folder.at(location)
        if would_list(place, output.address) or would_list(output, split_pattern(place)[0].address):
            raise StorageError(f"the output {output} overlaps the input {place}")


def require_room_for_output(output: Folder, inputs: Iterable[Location] = ()) -> None:
    """Refuse an output of no known format, or one that would harm what is there."""
    require_apart(output, inputs)
    (above, name), others = output.split(), output.children()
    if writer_for(name) is write_zarr:
        if above.fingerprint(name):
            raise StorageError(f"{output} is a file, but zarr is written as a folder")
        with suppress(FileNotFoundError, ValueError, KeyError):
            attributes = json.loads(output.read("zarr.json"))["attributes"]
            if attributes["format"] == ZARR_FORMAT:
                others = sorted(set(others) - {"zarr.json", *attributes["columns"]})
    if others:
        raise StorageError(f"{output} is a folder that holds something else: {others[0]}")


def write_output(
    source: Source,
    compute: Compute,
    output: Folder,
    watch: Callable[[pa.Table], None] = lambda table: None,
) -> int:
    """Write one Parquet or CSV file, or a zarr group, as the name says. Returns the row count.

    Workers read and compute, and only this process writes. `watch` sees each table as it passes.
    """
    require_room_for_output(output)
    rows = 0

    def checked(tables: Iterable[pa.Table], fields: pa.Schema) -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += table.num_rows
            watch(table)
            yield table if table.schema == fields else table.cast(fields)

    name = output.split()[1]
    with closing(_tables(source, compute)) as tables:
        if (first := next(tables, None)) is None:
            raise DataError("the data has no rows")
        with _published(output) as path:
            writer_for(name)(path, first.schema, checked(chain([first], tables), first.schema))
    return rows


@contextmanager
def _published(output: Folder) -> Iterator[Path]:
    """A local path whose content becomes the output if all goes well."""
    if output.is_local:
        path = Path(output.address)
        with staging(path) as staged:
            yield staged
            if path.is_dir() and not staged.is_dir():
                path.rmdir()
            publish(staged, path)
        return
    with TemporaryDirectory() as scratch:
        yield (staged := Path(scratch, "output"))
        if staged.is_file():
            above, name = output.split()
            above.upload(name, staged)
        else:
            _upload_group(staged, output)


def _upload_group(staged: Path, output: Folder) -> None:
    """Many objects cannot change at once, so until they all have, the root is no zarr group."""
    root, stale = (staged / "zarr.json").read_bytes(), set(output.names()) - {"zarr.json"}
    attributes = json.loads(root)["attributes"]
    attributes["columns"] += {name.partition("/")[0] for name in stale}
    output.write(
        "zarr.json", json.dumps({"node_type": "unfinished", "attributes": attributes}).encode()
    )
    output.delete(*stale)
    for path in staged.glob("*/**/*"):
        if path.is_file():
            output.upload(path.relative_to(staged).as_posix(), path)
    output.write("zarr.json", root)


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
            return list(self.stream(run, inputs))


def _tables(source: Source, compute: Compute) -> Generator[pa.Table, None, None]:
    """The output in row order. Few runs are ahead of the writer, which bounds the memory."""
    client = None if source.in_memory else executor.current_client()
    job, width = _Job(source.steps, compute), executor.parallelism(client)
    ahead: deque[tuple[Callable[[], Iterable[pa.Table]], int]] = deque()
    with ExitStack() as stack:
        advance = stack.enter_context(progress.track("Scoring", len(source.parts)))
        submit: Callable[..., Any]
        if client:
            # As a task's result, the job reaches each worker once, and survives the loss of one.
            shared = client.submit(_identity, job, pure=False)
            submit = partial(client.submit, _Job.run, shared, pure=False)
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
            streamed = max(part.rows or 0 for part in run) > HELD_ROWS
            result = partial(job.stream, run, inputs) if streamed else submit(run, inputs).result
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


def _identity(job: _Job) -> _Job:
    return job

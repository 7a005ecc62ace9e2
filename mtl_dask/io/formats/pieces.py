"""What the readers of all formats have in common."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

import pyarrow as pa
from dask.task_spec import Task

from mtl_dask.core import progress
from mtl_dask.core.block import BLOCK_BYTES
from mtl_dask.core.threads import even_slices, thread_map
from mtl_dask.engine import executor
from mtl_dask.engine.source import chained
from mtl_dask.io.formats.input_file import InputFile

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Text up to this size is parsed once and held in memory, and no cluster is asked for help.
SMALL_BYTES = 2**26
#: The share of a large text file that one task parses.
RANGE_BYTES = BLOCK_BYTES


@dataclass(frozen=True)
class FilePiece:
    """Consecutive rows of one file. `read` takes column names, and yields tables."""

    read: Callable[[Sequence[str]], Iterator[pa.Table]]
    rows: int
    nbytes: int


@dataclass
class SurveyedFile:
    """What one table file holds."""

    file: InputFile
    header: tuple[str, ...]
    pieces: list[FilePiece]
    #: Of the columns that have types of their own. A column without values has the null type.
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    #: Of the columns that are text until all files have been seen.
    tallies: dict[str, Counter[str]] = field(default_factory=dict)
    #: The columns of whole decimals that go past int64, and so are text where they are ids.
    wide: frozenset[str] = frozenset()
    #: The names of the columns that have a Parquet field id, by that id.
    names_by_id: Mapping[int, str] = field(default_factory=dict)


def text_bytes(file: InputFile) -> int:
    """Roughly the size once decompressed."""
    return file.size * (6 if file.codec else 1)


def is_small(files: Sequence[InputFile]) -> bool:
    return sum(map(text_bytes, files)) <= SMALL_BYTES


def line_ranges(file: InputFile, start: int = 0) -> list[slice]:
    length = file.size - start
    ranges = even_slices(length, -(-length // RANGE_BYTES))
    return [slice(start + piece.start, start + piece.stop) for piece in ranges]


def read_lines(raw: pa.NativeFile, span: slice) -> pa.Buffer:
    """The whole lines that begin within a range of bytes."""

    def line_start(position: int) -> int:
        if position == 0:
            return 0
        raw.seek(position - 1)
        while (chunk := raw.read(2**16)) and b"\n" not in chunk:
            pass
        return int(raw.tell() - len(chunk) + chunk.find(b"\n") + 1)

    start, stop = line_start(span.start), line_start(span.stop)
    raw.seek(start)
    return raw.read_buffer(stop - start)


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], description: str, here: bool
) -> list[Result]:
    """`map`, on the cluster if there is one, unless the work is to stay here."""
    if here or not items:
        return thread_map(function, items)
    client, token = executor.current_client(), uuid4().hex
    batches = even_slices(len(items), min(len(items), 16 * executor.parallelism(client)))
    graph: dict[Any, Any] = {}
    for number, batch in enumerate(batches):
        key = (f"survey-{token}", number)
        graph[key] = Task(key, partial(_map, function, items[batch]))
    with progress.track(description, len(graph)) as advance:
        results = executor.compute(graph, list(graph), client, dict.fromkeys(graph, 1), advance)
    return chained(results)


def _map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [function(item) for item in items]

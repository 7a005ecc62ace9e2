"""svmlight files, whose `qid` is the task. The rows stay sparse."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import scipy.sparse as sp

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.engine.source import Part
from mtl_dask.errors import DataError, LimitError, SettingsError
from mtl_dask.io.formats import pieces
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.source import FileSource

#: A feature is named after its index in the file, so no guess at the first index can shift it.
PREFIX = "f"
MAX_INDEX = 2**24

Span = tuple[InputFile, slice | None]


@dataclass
class _Extent:
    rows: int = 0
    first: int = 1
    stop: int = 1
    has_task: bool = True
    whole_labels: bool = True
    held: list[Block] | None = None


def svmlight_source(
    files: Sequence[InputFile], columns: Roles | Schema, options: ReadOptions
) -> FileSource:
    small = pieces.is_small(files)
    spans: list[Span] = []
    for file in files:
        plain = file.codec is None and options.encoding == "utf-8"
        spans += [(file, span) for span in pieces.line_ranges(file)] if plain else [(file, None)]
    extents = pieces.parallel_map(partial(_measure, options, small), spans, "Surveying", small)
    schema = columns if isinstance(columns, Schema) else _schema(columns, extents)
    first = first_index(schema)
    whole = all(extent.whole_labels for extent in extents)
    parts, starts = [], dict.fromkeys(map(str, files), 0)
    for (file, span), extent in zip(spans, extents, strict=True):
        if schema.task and not extent.has_task:
            raise DataError(f"{file} has no qid to give the task")
        blocks = partial(_parse, options, file, span) if extent.held is None else extent.held.copy
        read = partial(_read, blocks, schema, first, whole, starts[str(file)])
        nbytes = span.stop - span.start if span else pieces.text_bytes(file)
        parts.append(Part(read, nbytes, extent.rows))
        starts[str(file)] += extent.rows
    return FileSource(schema, parts, in_memory=small, files=tuple(files))


def _schema(roles: Roles, extents: Sequence[_Extent]) -> Schema:
    if roles != Roles(task=roles.task, target=roles.target[:1]):
        raise SettingsError("svmlight files have a label, a qid and features, but no other columns")
    first = min((extent.first for extent in extents), default=1)
    stop = max((extent.stop for extent in extents), default=1)
    if stop > MAX_INDEX:
        raise LimitError(f"feature index {stop - 1:,} is past the limit of {MAX_INDEX - 1:,}")
    task = roles.task or ("qid" if any(e.has_task and e.rows for e in extents) else None)
    return Schema(feature_names(first, stop), task=task, target=roles.target or ("label",))


def feature_names(first: int, stop: int) -> tuple[str, ...]:
    return tuple(f"{PREFIX}{index}" for index in range(first, stop))


def first_index(schema: Schema) -> int:
    first = int(f"{PREFIX}0" not in schema.numeric[:1])
    names = feature_names(first, first + len(schema.features))
    if schema.features != names or set(schema.keep) - {schema.task}:
        raise DataError("svmlight files have numbered features, but named columns are needed here")
    return first


def _measure(options: ReadOptions, hold: bool, span: Span) -> _Extent:
    extent = _Extent(held=[] if hold else None)
    for block in _parse(options, *span):
        extent.rows += len(block)
        extent.first = min(extent.first, int(block.X.indices.min(initial=1)))
        extent.stop = max(extent.stop, block.X.shape[1])
        extent.has_task &= block.task is not None
        extent.whole_labels &= bool((np.asarray(block.y) % 1 == 0).all())
        if extent.held is not None:
            extent.held.append(block)
    return extent


def _parse(options: ReadOptions, file: InputFile, span: slice | None) -> Iterator[Block]:
    """Blocks whose columns are the file's indices."""
    from sklearn.datasets import load_svmlight_file

    with file.open_text(options.encoding) as stream:
        for lines in [pieces.read_lines(stream, span).to_pybytes()] if span else _chunks(stream):
            lines = lines.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")
            if b"\0" in lines:
                raise file.not_text(options.encoding)
            try:
                X, y, task = load_svmlight_file(io.BytesIO(lines), zero_based=True, query_id=True)
            except (ValueError, OverflowError, IndexError) as error:
                raise DataError(f"{file} cannot be read as svmlight: {error}") from error
            if len(task) not in (0, len(y)):
                raise DataError(f"some rows of {file} have a qid, and others have none")
            if len(y):
                yield Block(sp.csr_array(X), y, task if len(task) else None, origin=str(file))


def _chunks(stream: pa.NativeFile) -> Iterator[bytes]:
    rest = b""
    while more := stream.read(pieces.RANGE_BYTES):
        lines, _, rest = (rest + more).rpartition(b"\n")
        yield lines
    yield rest


def _read(
    blocks: Callable[[], Iterable[Block]], schema: Schema, first: int, whole: bool, start: int
) -> Iterator[Block]:
    width = len(schema.numeric)
    for block in blocks():
        # A feature that the schema lacks was zero in all training rows, so has no effect.
        X = block.X[:, first : first + width]
        y = np.asarray(block.y, np.int64 if whole else np.float64)
        shaped = Block(
            sp.csr_array((X.data, X.indices, X.indptr), shape=(len(block), width)),
            y if schema.target else None,
            block.task if schema.task else None,
            origin=block.origin,
            positions=range(start, start + len(block)),
        )
        start += len(block)
        yield shaped

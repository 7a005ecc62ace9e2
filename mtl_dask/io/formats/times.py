"""A time column that files hold as text, as dates."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.io.formats import text
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.source import FileSource
from mtl_dask.io.tables import as_column, is_category


def with_times(source: FileSource, time: str, options: ReadOptions) -> FileSource:
    """Parquet files often hold their dates as text."""
    contents = {
        address: replace(columns, types={**columns.types, time: pa.timestamp("us")})
        for address, columns in source.contents.items()
        if is_category(columns.types.get(time, pa.null()))
    }
    if not contents:
        return source
    parsed = source.map(partial(_parse_times, time, options))
    return replace(parsed, contents={**source.contents, **contents})


def _parse_times(time: str, options: ReadOptions, block: Block) -> Block:
    cells = pa.chunked_array([pa.array(block.columns[time]).cast(pa.string())])
    kind = text.decide(time, "date", text.tally(cells, "date", options), options, Schema(()), False)
    start = int(np.asarray(block.positions)[0])
    times = pa.chunked_array([text.convert(cells, kind, options, time, block.origin, start)])
    return replace(block, columns={**block.columns, time: as_column(times)})

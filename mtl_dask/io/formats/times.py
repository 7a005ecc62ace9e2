"""A time column that files hold as text or as numbers, as dates."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.formula.inputs import digits_of
from mtl_dask.io.formats import text
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.source import FileSource
from mtl_dask.io.formats.widening import Columns, with_text_settings
from mtl_dask.io.tables import as_column, is_category, is_number


def with_times(source: FileSource, time: str, options: ReadOptions) -> FileSource:
    """Parquet files often hold their dates as text, or as numbers such as 20241231."""
    contents = {
        address: _as_dates(columns, time, options)
        for address, columns in source.contents.items()
        if _holds_dates(columns, time, options)
    }
    if not contents:
        return source
    contents = {**source.contents, **contents}
    schema = with_text_settings(source.schema, list(contents.values()))
    return replace(source.map(partial(_parse_times, time, options), schema), contents=contents)


def _holds_dates(columns: Columns, time: str, options: ReadOptions) -> bool:
    kind = columns.types.get(time, pa.null())
    # Numbers in a text file have been tried as dates already.
    if is_number(kind) and time not in columns.untyped:
        return digits_of(options.date_format) is not None
    return is_category(kind)


def _as_dates(columns: Columns, time: str, options: ReadOptions) -> Columns:
    """With the form that was given, for a model to keep."""
    columns = replace(columns, types={**columns.types, time: pa.timestamp("us")})
    if options.date_format is None:
        return columns
    formats = dict(columns.date_formats) | {time: options.date_format}
    return replace(columns, read_options=options.remembered, date_formats=tuple(formats.items()))


def _parse_times(time: str, options: ReadOptions, block: Block) -> Block:
    values = pa.array(block.columns[time], from_pandas=True)
    if pa.types.is_floating(values.type):
        # Arrow would write a long one with an exponent.
        values = values.cast(pa.int64(), safe=False)
    cells = pa.chunked_array([values.cast(pa.string())])
    kind = text.decide(time, "date", text.tally(cells, "date", options), options, Schema(()), False)
    start = int(np.asarray(block.positions)[0])
    times = pa.chunked_array([text.convert(cells, kind, options, time, block.origin, start)])
    return replace(block, columns={**block.columns, time: as_column(times)})

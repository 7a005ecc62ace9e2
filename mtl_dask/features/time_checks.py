"""Refuse a time column that would give a wrong model."""

from collections.abc import Iterator

from mtl_dask.core.block import Block
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError
from mtl_dask.features import Encoder, Summary
from mtl_dask.features.dates import DATE_COLUMNS
from mtl_dask.features.periods import NO_TIMES, TIME, Times
from mtl_dask.features.time_codes import possible_forms, require_no_time_codes


def require_times(source: Source, encoder: Encoder, summary: Summary) -> None:
    schema, name = summary.schema, encoder.time
    if name is None:
        return
    if name in schema.numeric:
        column = schema.numeric.index(name)
    else:
        column = len(schema.numeric) + schema.dates.index(name) * len(DATE_COLUMNS)
    _, weight, gaps = summary.totals[:, column]
    if gaps and not weight:
        raise DataError(f"the time column {name!r} has no values")
    # The mean spares most columns a pass.
    if name in schema.numeric and possible_forms(summary.means[column]):
        times = scan(source.map(encoder.with_time), _times_in, Times.merge, "Reading times")
        require_no_time_codes(name, times.values)


def _times_in(blocks: Iterator[Block]) -> Times:
    return Times.merge([NO_TIMES, *(Times.of(block.columns[TIME]) for block in blocks)])

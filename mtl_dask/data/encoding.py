"""Fit feature steps on a source, and apply them to one."""

from mtl_dask.data.source import Source
from mtl_dask.errors import DataError
from mtl_dask.features import Encoder


def fit_encoder(source: Source) -> Encoder:
    if others := source.schema.categorical + source.schema.dates:
        raise DataError(f"column {others[0]!r} does not hold numbers")
    return Encoder(source.schema)


def encoded(source: Source, encoder: Encoder) -> Source:
    return source.flat_map(encoder.encode, encoder.encoded_schema(source.schema))

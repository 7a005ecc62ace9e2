"""Row blocks from Arrow tables, the form that every frame and table file passes through."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.block import Block, Column
from mtl_dask.core.by_column import SHORT_ROWS, ByColumn
from mtl_dask.core.matrices import Matrix
from mtl_dask.core.schema import Roles, Schema, is_row_number, require_columns
from mtl_dask.core.zones import zone_of
from mtl_dask.errors import DataError
from mtl_dask.formula.inputs import is_named

_FLOATS = (pa.float32(), pa.float64())
_FLOAT_IDS = {kind.id for kind in _FLOATS}
_NUMBER_TESTS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_null,
)
_TEXT_FORM_TESTS = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
    pa.types.is_time,
)
_LEVELS = pa.dictionary(pa.int32(), pa.string())
_CATEGORIES = {kind.id for kind in (_LEVELS, pa.string(), pa.large_string(), pa.string_view())}


def is_number(kind: pa.DataType) -> bool:
    return kind in _FLOATS or any(test(kind) for test in _NUMBER_TESTS)


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_category(kind: pa.DataType) -> bool:
    return kind.id in _CATEGORIES


def table_schema(fields: pa.Schema, roles: Roles, origin: str = "") -> Schema:
    """Sort a table's feature columns into numbers, categories and dates by their types."""
    features = roles.features
    if features is None:
        others = set(roles.required) | (set(roles.keep) - set(roles.categorical))
        others |= set(filter(is_row_number, fields.names)) - set(roles.categorical)
        features = tuple(name for name in fields.names if name not in others)
    require_columns([*roles.columns, *features], fields.names, origin)
    if roles.task in roles.target:
        raise DataError(f"column {roles.task!r} cannot be both the task and the target")
    for name in (*roles.required, *roles.categorical):
        if pa.types.is_nested(kind := fields.field(name).type):
            raise DataError(f"column {name!r} holds {kind}, not one value for each row")
    zones = {name: zone_of(fields.field(name).type) for name in features}
    numeric, categorical, dates = [], [], []
    for name in dict.fromkeys(features):
        kind = fields.field(name).type
        if name in roles.target or name == roles.task:
            raise DataError(f"column {name!r} cannot be a feature as well as the task or target")
        if name in roles.categorical or is_category(kind):
            categorical.append(name)
        elif is_date(kind):
            dates.append(name)
        elif is_number(kind):
            numeric.append(name)
        else:
            raise DataError(
                f"column {name!r} holds {kind}, not numbers, text or dates: convert or drop it"
            )
    return Schema(
        numeric=tuple(numeric),
        categorical=tuple(categorical),
        dates=tuple(dates),
        task=roles.task,
        target=roles.target,
        weight=roles.weight,
        offset=roles.offset,
        keep=roles.keep,
        tabular=True,
        booleans=tuple(field.name for field in fields if pa.types.is_boolean(field.type)),
        zones=tuple(sorted((name, zone) for name, zone in zones.items() if zone is not None)),
    )


def in_zones(table: pa.Table, schema: Schema) -> pa.Table:
    """The same instants, in the schema's time zones."""
    for name, zone in schema.zones:
        if is_named(zone) and (place := table.schema.get_field_index(name)) >= 0:
            values = table[name]
            if is_named(zone_of(values.type)):
                converted = values.cast(pa.timestamp(values.type.unit, zone))
                table = table.set_column(place, name, converted)
    return table


def table_block(table: pa.Table, schema: Schema, origin: str = "", start: int = 0) -> Block:
    """The schema's columns of a table. Missing numbers become NaN."""
    require_columns(schema.columns, table.column_names, origin)

    def numbers(name: str | None) -> np.ndarray | None:
        return None if name is None else _numbers(table, name, origin)

    def column(name: str) -> Column:
        try:
            return as_column(table[name])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            kind, where = table[name].type, f" of {origin}" if origin else ""
            raise DataError(
                f"column {name!r}{where} holds {kind}: convert it to text ({error})"
            ) from error

    y = None
    if len(schema.target) == 1:
        y = column(schema.target[0])
    elif schema.target:
        y = np.asarray(_matrix(table, schema.target, origin))
    others = (*schema.categorical, *schema.dates, *schema.keep)
    return Block(
        X=_matrix(table, schema.numeric, origin),
        y=y,
        task=None if schema.task is None else column(schema.task),
        weight=numbers(schema.weight),
        offset=numbers(schema.offset),
        columns={name: column(name) for name in others},
        origin=origin,
        positions=range(start, start + table.num_rows),
    )


def as_column(values: pa.ChunkedArray) -> Column:
    """Values kept exact: text, and integers with gaps, as a Categorical; dates in local time.

    UUIDs, bytes and times of day become text. Lists and structs have no such form, and are gaps.
    """
    kind = values.type
    if pa.types.is_timestamp(kind) and kind.tz:
        values = pc.local_timestamp(values)
    if is_date(kind):
        return values.cast(pa.timestamp("us"), safe=False).to_numpy()
    if pa.types.is_decimal(kind):
        return as_column(values.cast(pa.int64() if kind.scale == 0 else pa.float64()))
    if is_valueless(kind):
        return np.full(len(values), np.nan)
    if pa.types.is_floating(kind) or (is_number(kind) and values.null_count == 0):
        return values.to_numpy()
    if isinstance(kind, pa.BaseExtensionType):
        values = pa.chunked_array([chunk.storage for chunk in values.chunks], kind.storage_type)
    encoded = values.dictionary_encode().unify_dictionaries().combine_chunks()
    codes = encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    levels = encoded.dictionary.to_numpy(zero_copy_only=False)
    if kind == pa.uuid():
        levels = np.array([str(UUID(bytes=level)) for level in levels], object)
    elif becomes_text(kind):
        levels = np.array([_as_text(level) for level in levels], object)
    return pd.Categorical.from_codes(codes, pd.Index(levels, levels.dtype), validate=False)


def is_valueless(kind: pa.DataType) -> bool:
    """Whether `as_column` gives nothing but gaps."""
    storage = getattr(kind, "storage_type", kind)
    return bool(pa.types.is_null(storage) or pa.types.is_nested(storage))


def becomes_text(kind: pa.DataType) -> bool:
    """Whether `as_column` writes these values out as text."""
    return isinstance(kind, pa.BaseExtensionType) or any(test(kind) for test in _TEXT_FORM_TESTS)


def is_wide_integer(kind: pa.DataType, ends: Sequence[Any]) -> bool:
    """Whether a decimal column with these extremes holds whole numbers past int64."""
    is_whole = pa.types.is_decimal(kind) and kind.scale == 0
    return is_whole and any(end is not None and not -(2**63) <= end < 2**63 for end in ends)


def _as_text(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _numbers(table: pa.Table, name: str, origin: str) -> np.ndarray:
    values = table[name]
    if values.type not in _FLOATS:
        if not is_number(values.type) and values.null_count < len(values):
            where = f" of {origin}" if origin else ""
            raise DataError(f"column {name!r}{where} holds {values.type}, where numbers are needed")
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy()


def _matrix(table: pa.Table, names: Sequence[str], origin: str) -> Matrix:
    if names and 0 < table.num_rows < SHORT_ROWS:
        batch, *others = table.select(names).to_batches()
        if not others and all(kind.id in _FLOAT_IDS for kind in batch.schema.types):
            return batch.to_tensor(null_to_nan=True).to_numpy()
    columns = [_numbers(table, name, origin) for name in names]
    return ByColumn(columns) if columns else np.empty((table.num_rows, 0), np.float32)

"""One type for each column, over files that were written on different days."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from mtl_dask.core.schema import Roles, Schema, is_row_number, require_columns
from mtl_dask.core.zones import require_comparable
from mtl_dask.errors import ColumnTypeError, DataError
from mtl_dask.formula.inputs import NAIVE, is_named
from mtl_dask.io.tables import is_category, is_date, is_number, is_valueless, table_schema

Types = Mapping[str, pa.DataType]


@dataclass(frozen=True)
class Columns:
    """The columns of one file."""

    origin: str
    types: Types
    #: Those that were text, whose integers are therefore text as much as numbers.
    untyped: frozenset[str] = frozenset()
    #: These are as in `Schema`, but for all its columns.
    zones: tuple[tuple[str, str], ...] = ()
    read_options: tuple[tuple[str, Any], ...] = ()
    date_formats: tuple[tuple[str, str], ...] = ()


def unify(files: Iterable[Columns], columns: Roles | Schema) -> tuple[Schema, Types]:
    """The schema of all files together, and the type that each of its columns is read as."""
    seen: dict[str, dict[tuple[pa.DataType, bool], str]] = {}
    origins, previous, different = [], None, []
    for file in files:
        origins.append(file.origin)
        if (layout := replace(file, origin="")) == previous:
            continue
        previous = layout
        different.append(file)
        require_columns(columns.required, list(file.types), file.origin)
        for name, kind in file.types.items():
            seen.setdefault(name, {}).setdefault((_plain(kind), name in file.untyped), file.origin)
    wanted = set(columns.columns)
    if columns.features is None:
        wanted |= {name for name in seen if not is_row_number(name)}
    types = {
        name: _widest(name, kinds, columns) if name in wanted else None
        for name, kinds in seen.items()
    }
    fields = pa.schema({name: kind or pa.null() for name, kind in types.items()})
    origin = origins[0] if len(origins) == 1 else ""
    schema = columns if isinstance(columns, Schema) else table_schema(fields, columns, origin)
    numbers = (*schema.numeric, *filter(None, (schema.weight, schema.offset)))
    for names, test, what in ((numbers, is_number, "numbers"), (schema.dates, is_date, "dates")):
        for name in names:
            for (kind, _), origin in seen[name].items():
                if kind != pa.null() and not test(kind):
                    raise ColumnTypeError(f"column {name!r} of {origin} holds {kind}, not {what}")
    if isinstance(columns, Schema):
        _require_zones(different, schema)
    else:
        schema = replace(with_text_settings(schema, different), zones=_zones(different, schema))
    return schema, {name: types[name] for name in schema.columns}


def with_text_settings(schema: Schema, files: Sequence[Columns]) -> Schema:
    """With the way in which the last of the text files was read."""
    options = next((file.read_options for file in reversed(files) if file.read_options), ())
    formats = {name: form for file in files for name, form in file.date_formats}
    return replace(schema, read_options=options, date_formats=tuple(formats.items()))


def _require_zones(files: Sequence[Columns], schema: Schema) -> None:
    for name, zone in schema.zones:
        if name not in schema.features:
            continue
        for file in files:
            require_comparable(name, dict(file.zones).get(name), zone, file.origin)


def _zones(files: Sequence[Columns], schema: Schema) -> tuple[tuple[str, str], ...]:
    """Each feature takes the zone of its first file, if the others can be converted to that."""
    zones = {}
    for name in sorted({name for file in files for name, _ in file.zones} & {*schema.features}):
        found: dict[str | None, str] = {}
        for file in files:
            if file.types.get(name, pa.null()) != pa.null():
                found.setdefault(dict(file.zones).get(name), file.origin)
        if NAIVE in found:
            for zone, origin in found.items():
                require_comparable(name, zone, NAIVE, origin, found[NAIVE])
        first = next(iter(found), None)
        if first is not None and (len(found) == 1 or all(map(is_named, found))):
            zones[name] = first
    return tuple(zones.items())


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        # Levels that are numbers are levels still.
        text = is_category(kind.value_type)
        return pa.string() if text else pa.dictionary(pa.int32(), kind.value_type)
    return pa.string() if is_category(kind) else kind


def _widest(
    name: str, seen: Mapping[tuple[pa.DataType, bool], str], columns: Roles | Schema
) -> pa.DataType:
    if any(kind == pa.string() for kind, _ in seen):
        if isinstance(columns, Schema) and name in columns.categorical:
            # A model matches its levels by value, however they are written.
            return pa.string()
        seen = {
            (kind, untyped): origin
            for (kind, untyped), origin in seen.items()
            if not (untyped and (kind == pa.int64() or pa.types.is_decimal(kind)))
        }
    kinds = {kind: origin for (kind, _), origin in seen.items() if kind != pa.null()}
    if len(kinds) <= 1:
        return next(iter(kinds), pa.null())
    if all(map(is_valueless, kinds)):
        return pa.null()
    if all(map(is_date, kinds)):
        return pa.timestamp("us")
    if all(map(is_number, kinds)):
        # pandas turns ids into floats on a day when one is missing.
        whole = name == columns.task or all(
            pa.types.is_integer(kind) or kind == pa.bool_() for kind in kinds
        )
        return (pa.uint64() if pa.uint64() in kinds else pa.int64()) if whole else pa.float64()
    first = next(iter(kinds))
    other = next(k for k in kinds if k != first and not (is_number(k) and is_number(first)))
    raise DataError(
        f"column {name!r} holds {first} in {kinds[first]}, but {other} in {kinds[other]}"
    )


def conform(
    columns: Mapping[str, pa.Array], rows: int, types: Types, origin: str
) -> dict[str, pa.Array]:
    """Columns as the types that all files share. One that this file lacks is missing throughout."""
    conformed = {}
    for name, kind in types.items():
        values = columns.get(name)
        if values is None or values.null_count == rows or kind == pa.null():
            values = pa.nulls(rows, kind)
        elif _plain(values.type) != kind and not (is_date(kind) and is_date(values.type)):
            try:
                values = values.cast(kind)
            except pa.ArrowException as error:
                raise DataError(
                    f"column {name!r} of {origin} cannot be read as {kind}, "
                    f"as in the other files: {error}"
                ) from error
        conformed[name] = values
    return conformed

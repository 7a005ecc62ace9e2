"""One type for each column, over files that were written on different days."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from mtl_dask.core.schema import Roles, Schema, require_columns
from mtl_dask.errors import DataError
from mtl_dask.io.formats.names import essential, named
from mtl_dask.io.tables import is_category, is_date, is_number, table_schema

Types = Mapping[str, pa.DataType]


@dataclass(frozen=True)
class Columns:
    """The columns of one file."""

    origin: str
    types: Types
    #: Those that were text, whose integers are therefore text as much as numbers.
    untyped: frozenset[str] = frozenset()


def unify(files: Iterable[Columns], columns: Roles | Schema) -> tuple[Schema, Types]:
    """The schema of all files together, and the type that each of its columns is read as."""
    demanded = isinstance(columns, Schema)
    wanted = set(named(columns)) if demanded or columns.features is not None else None
    seen: dict[str, dict[tuple[pa.DataType, bool], str]] = {}
    origins, previous = [], None
    for file in files:
        origins.append(file.origin)
        if (file.types, file.untyped) == previous:
            continue
        previous = (file.types, file.untyped)
        required = named(columns) if demanded else essential(columns)
        require_columns(required, list(file.types), file.origin)
        for name, kind in file.types.items():
            seen.setdefault(name, {}).setdefault((_plain(kind), name in file.untyped), file.origin)
    types = {
        name: _widest(name, kinds, name == columns.task) if not wanted or name in wanted else None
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
                    raise DataError(f"column {name!r} of {origin} holds {kind}, not {what}")
    return schema, {name: types[name] for name in schema.columns}


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        # Levels that are numbers are levels still.
        text = is_category(kind.value_type)
        return pa.string() if text else pa.dictionary(pa.int32(), kind.value_type)
    return pa.string() if is_category(kind) else kind


def _widest(name: str, seen: Mapping[tuple[pa.DataType, bool], str], is_id: bool) -> pa.DataType:
    if any(kind == pa.string() for kind, _ in seen):
        seen = {key: origin for key, origin in seen.items() if key != (pa.int64(), True)}
    kinds = {kind: origin for (kind, _), origin in seen.items() if kind != pa.null()}
    if len(kinds) <= 1:
        return next(iter(kinds), pa.null())
    if all(map(is_date, kinds)):
        return pa.timestamp("us")
    if all(map(is_number, kinds)):
        # pandas turns ids into floats on a day when one is missing.
        whole = is_id or all(pa.types.is_integer(kind) or kind == pa.bool_() for kind in kinds)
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
        if values is None or values.null_count == rows:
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

"""Run an exported query in ZetaSQL, Google's reference engine for the language of BigQuery."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
from zetasql.api import CatalogBuilder, PreparedQuery, TableBuilder, create_table_content
from zetasql.types import AnalyzerOptions, LanguageOptions, TypeKind, ZetaSQLBuiltinFunctionOptions

from tests.warehouses import tables_of

#: The characters that BigQuery's manual rules out of column names.
UNSUPPORTED = re.escape('!"$()*,./;?@[\\]^`{}~')
LANGUAGE = LanguageOptions.maximum_features()


def in_zetasql(export, rows):
    tables = tables_of(export, rows)
    given = tables.pop("input")
    # Its tables take only numbers, booleans and text, so times are cast on the way in.
    columns, selected = {"position": np.arange(len(given))}, ["position"]
    for number, (field, values) in enumerate(zip(given.schema, given.columns, strict=True)):
        value = f"c{number}"
        columns[value] = values
        if pa.types.is_timestamp(field.type):
            columns[value] = pa.array([time and time.isoformat() for time in values.to_pylist()])
            value = f"CAST({value} AS {'TIMESTAMP' if field.type.tz else 'DATETIME'})"
        selected.append(f"{value} AS `{re.sub(f'[{UNSUPPORTED}]', '_', field.name)}`")
    query = (export / "score.sql").read_text("utf-8")
    found = _run(
        f"WITH input AS (SELECT {', '.join(selected)} FROM given) SELECT * FROM ({query})",
        tables | {"given": pa.table(columns)},
    )
    assert not re.search(f"[{UNSUPPORTED}]", "".join(found))
    found = found.sort_values("position", ignore_index=True).drop(columns="position")
    return found.rename(columns=dict(zip(found, given.column_names, strict=False)))


def _run(query, tables):
    catalog, contents = CatalogBuilder("tables"), {}
    for name, table in tables.items():
        declared = TableBuilder(name)
        for field in table.schema:
            declared = declared.add_column(field.name, _kind(field.type))
        catalog = catalog.add_table(declared.build())
        contents[name] = create_table_content([[*row.values()] for row in table.to_pylist()])
    functions = ZetaSQLBuiltinFunctionOptions(language_options=LANGUAGE)
    builder = PreparedQuery.builder().set_sql(query).set_table_content(contents)
    builder = builder.set_catalog(catalog.with_builtin_functions(functions).build())
    options = AnalyzerOptions(language_options=LANGUAGE, default_timezone="UTC")
    with builder.set_analyzer_options(options).prepare() as prepared:
        rows = prepared.execute().content.table_data.row
        names = [column.name for column in prepared.columns]
    return pd.DataFrame([[_value(cell) for cell in row.cell] for row in rows], None, names)


def _kind(kind):
    if pa.types.is_floating(kind):
        return TypeKind.TYPE_DOUBLE
    if pa.types.is_integer(kind):
        return TypeKind.TYPE_INT64
    return TypeKind.TYPE_BOOL if pa.types.is_boolean(kind) else TypeKind.TYPE_STRING


def _value(cell):
    """None for a time, which no test reads back."""
    values = cell.double_value, cell.int64_value, cell.bool_value, cell.string_value
    return next((value for value in values if value is not None), None)

"""A model as a folder of one query and the Parquet tables that it joins."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mtl_dask.errors import StorageError
from mtl_dask.formula.model import ModelFormula
from mtl_dask.formula.operations import Expression
from mtl_dask.formula.sql import Query
from mtl_dask.serving.places import read_formula
from mtl_dask.storage.folder import Folder

QUERY = "score.sql"
_FIRST_LINE = "-- Written by mtl-dask export."
_TABLE = re.compile(r"mtl_[0-9a-f]{8}_\d+\w*\.parquet", re.IGNORECASE)
#: Raise it when one model gets other tables, so that those get other names.
_LAYOUT = 2
_TYPES = {"O": pa.string(), "i": pa.int64(), "f": pa.float64()}


def require_room_for_export(folder: Folder) -> list[str]:
    """Refuse a place that holds anything but an export. Returns the files that are there."""
    if folder.is_file():
        raise StorageError(f"{folder} is a file, but SQL is exported as a folder")
    names = folder.names()
    is_ours = QUERY in names and folder.read(QUERY).startswith(_FIRST_LINE.encode())
    if others := [n for n in names if not (_TABLE.fullmatch(n) or (n == QUERY and is_ours))]:
        raise StorageError(f"{folder} holds {others[0]}, which is no part of an export")
    return names


def export_sql(model: Folder, dialect: str, out: Folder) -> bool:
    """Make `out` hold the SQL of a saved model. Returns whether anything had to change.

    Tables are named after the model and the query is written last, so no query ever meets the
    tables of another model, here or in a warehouse.
    """
    earlier, (formula, header) = set(require_room_for_export(out)), read_formula(model)
    identity = f"{header['sha256']} {header.get('model_sha256')} {_LAYOUT}"
    prefix = f"mtl_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    query = model_query(formula, dialect, prefix)
    text = f"{_FIRST_LINE} Dialect: {dialect}.\n{query.text}".encode()
    tables = {f"{name}.parquet": columns for name, columns in query.tables.items()}
    if earlier == {QUERY, *tables} and out.read(QUERY) == text:
        return False
    for name, columns in tables.items():
        types = {key: _TYPES[column.dtype.kind] for key, column in columns.items()}
        pq.write_table(pa.table(columns, pa.schema(types)), sink := pa.BufferOutputStream())
        out.write(name, sink.getvalue().to_pybytes())
    out.write(QUERY, text)
    if stale := earlier - {QUERY, *tables}:
        out.delete(*stale)
    return True


def model_query(model: ModelFormula, dialect: str, prefix: str) -> Query:
    """Its columns are named as in batch scoring."""
    outputs = _by_name("prediction", model.tasks, model.predictions)
    choices = {} if model.classes is None else dict.fromkeys(outputs, model.classes)
    if model.classes is not None:
        labels = model.tasks if model.columns_are_tasks else model.classes
        name = "probability" if model.probabilities else "score"
        outputs |= _by_name(name, labels, model.probabilities or model.decisions)
    if model.new_task:
        outputs["new_task"] = model.new_task
    return Query(model.formula, outputs, dialect, prefix, choices)


def _by_name(prefix: str, labels: Any, columns: Sequence[Expression]) -> dict[str, Expression]:
    if len(columns) == 1:
        return {prefix: columns[0]}
    return {f"{prefix}_{label}": column for label, column in zip(labels, columns, strict=True)}

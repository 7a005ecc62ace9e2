"""Read a `Dataset` as a model's training rows were read, whatever its files alone suggested."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.core.labels import normalized
from mtl_dask.core.matrices import dense
from mtl_dask.core.schema import Schema, is_row_number
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, MissingColumnError, NoTimeWarning
from mtl_dask.formula.levels import level_value, spelling
from mtl_dask.io.formats.source import VERBATIM, FileSource
from mtl_dask.model import Model

Rows = TypeVar("Rows", bound=Source)


def open_for_model(open_rows: Callable[[Schema], Rows], schema: Schema, model: Model) -> Rows:
    """Rows that come without the model's time column are of the next period."""
    time = model.encoder.time
    try:
        return open_rows(schema)
    except MissingColumnError:
        if time is None or time in dict(schema.derived):
            raise
    numeric = tuple(name for name in schema.numeric if name != time)
    dates = tuple(name for name in schema.dates if name != time)
    rows = open_rows(replace(schema, numeric=numeric, dates=dates))
    message = f"there is no column {time!r}, so all rows are scored as of a typical next period"
    warnings.warn(message, NoTimeWarning, stacklevel=4)
    position = schema.numeric.index(time) if time in schema.numeric else None
    with_time = replace(rows.schema, numeric=schema.numeric, dates=schema.dates)
    return rows.map(partial(_with_no_time, time, position), with_time)


def _with_no_time(time: str, position: int | None, block: Block) -> Block:
    if position is not None:
        return replace(block, X=np.insert(dense(block.X), position, np.nan, axis=1))
    return replace(block, columns={**block.columns, time: np.full(len(block), "NaT", "M8[us]")})


def as_trained(source: Source, model: Model) -> Source:
    if not isinstance(source, FileSource):
        return source
    if (
        source.reread
        and not source.steps
        and (schema := _schema_for(source, model.schema.underived()))
    ):
        source = source.reread(schema)
    return follow_labels(source, model)


def _schema_for(source: FileSource, trained: Schema) -> Schema | None:
    """The model's features beside the source's other columns, unless that would change nothing."""
    own = source.schema
    absent = set(trained.features) - {*own.features, *own.keep}
    if not trained.tabular or not all(map(is_row_number, absent)):
        return None
    if trained.exact_labels:
        # A model of format 1 takes the source's own types, and each file's own clock.
        numeric = (*sorted(absent), *own.numeric)
        as_before = replace(own, numeric=numeric, zones=(), exact_labels=True)
        return as_before if absent or own.zones else None
    roles = {role: getattr(own, role) for role in ("task", "weight", "offset")}
    for role, name in roles.items():
        # The source took the column for a feature, since nobody had said what it is.
        if name is None and getattr(trained, role) in own.features:
            roles[role] = getattr(trained, role)
    schema = replace(trained, target=own.target, keep=own.keep, **roles)
    depends_on_text = trained.categorical or trained.dates or trained.read_options
    is_text = any(columns.untyped for columns in source.contents.values())
    return schema if schema != own or (is_text and depends_on_text) else None


def follow_labels(source: FileSource, model: Model) -> FileSource:
    """Give task ids from text files the type of the model's, since text has none of its own."""
    if not source.is_untyped(source.schema.task):
        return source
    if model.tasks.dtype == object:
        return source.map(partial(_text_ids, frozenset(model.tasks)))
    if model.tasks.dtype.kind not in "iu":
        return source.map(partial(_ids_by_value, model.tasks.dtype))
    # Stands for every id that is no integer, and so is new.
    unused = np.setdiff1d(np.arange(len(model.tasks) + 1), model.tasks)[0]
    refuse = model.parameters.get("unknown_task") == "error"
    return source.map(partial(_integer_ids, None if refuse else int(unused)))


def _ids_by_value(dtype: np.dtype, block: Block) -> Block:
    """Dates or booleans. Any other id stays as it is, for the model to refuse."""
    task = pd.Categorical(block.task)
    values = [level_value(text) for text in normalized(task.categories.astype(str).to_numpy())]
    if not all(v in (0, 1) if dtype.kind == "b" else hasattr(v, "year") for v in values):
        return block
    return replace(block, task=np.array(values, object).astype(dtype)[task.codes])


def _text_ids(known: frozenset[str], block: Block) -> Block:
    def as_text(label: str | int | float) -> str:
        # A column of floats held 7.0, and perhaps 7 too.
        return (
            str(int(label)) if isinstance(label, float) and str(label) not in known else str(label)
        )

    task = pd.Categorical(block.task)
    labels = pd.Index(map(as_text, task.categories.tolist()), object)
    return replace(block, task=task.rename_categories(labels))


def _integer_ids(unused: int | None, block: Block) -> Block:
    task = block.task
    if not isinstance(task, pd.Categorical) or task.categories.dtype.kind in "iu":
        return block
    numbers = [_integer(spelling(text) or "") for text in task.categories]
    if unused is None and (new := pd.isna(numbers)[task.codes]).any():
        row = int(new.argmax())
        raise DataError(f"task {task[row]} in {block.place(row)} was not seen in fit")
    known = [unused or 0 if number is None else number for number in numbers]
    ids = np.array(known, np.uint64 if max(known) >= 2**63 else np.int64)
    return replace(block, task=ids[task.codes], columns={**block.columns, VERBATIM: task})


def _integer(text: str) -> int | None:
    """The integer that is written in just this way: 1, but not 01."""
    if len(text) <= 20 and text.removeprefix("-").isdecimal() and str(int(text)) == text:
        return int(text) if -(2**63) <= int(text) < 2**64 else None
    return None

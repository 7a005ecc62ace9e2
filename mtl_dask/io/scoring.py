"""Batch scoring: a model's predictions for files, beside the columns that identify each row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema
from mtl_dask.errors import ColumnTypeError, SettingsError
from mtl_dask.features.levels import level_texts
from mtl_dask.io.files import FileSource, ReadOptions, open_files
from mtl_dask.io.formats.options import DEFAULTS
from mtl_dask.io.formats.source import VERBATIM
from mtl_dask.io.formats.times import with_times
from mtl_dask.io.matching import follow_labels, open_for_model
from mtl_dask.io.output import require_room_for_output, write_output
from mtl_dask.model import Model, intervals
from mtl_dask.model.unseen import first_labels, new_levels
from mtl_dask.storage.folder import Folder, Location

#: These go before the name of a category or group, in columns that are counted but not written:
#: whether a row's level is new, and for a group that level's label.
_NEW_LEVEL, _NEW_LABEL = "new level:", "new label:"
#: Likewise: whether a row's prediction was held at a bound.
_FAR_OUT = "far out:"


class Scored(NamedTuple):
    rows: int
    new_task_rows: int
    #: Rows that have no score, because they have no task.
    set_aside: int
    #: For each category and group, the rows whose level was not in training.
    new_level_rows: dict[str, int]
    #: For each group, the first few such levels.
    new_labels: dict[str, list[str]]
    far_out_rows: int


def score_files(
    model: Model,
    locations: Sequence[Location],
    output: Folder,
    keep: Sequence[str] = (),
    options: ReadOptions = DEFAULTS,
    constants: Mapping[str, Any] | None = None,
    quantiles: Sequence[float] = (),
) -> Scored:
    """Write the kept columns, the task, the prediction, any quantiles, and any constants.

    Flags say whose task is new, and whose level of each group.
    """
    scorer, levels = model.for_workers(), None
    if len(quantiles):
        levels = intervals.checked_levels(quantiles)
        scorer = replace(scorer, uncertainty=intervals.uncertainty_for_intervals(model))
    require_room_for_output(output, locations)
    kept = tuple(dict.fromkeys(name for name in keep if name != model.schema.task))
    files = open_to_score(locations, model, options, kept)
    source, counts = follow_labels(files, model), Counter[str]()
    labels: dict[str, list[str]] = {group.name: [] for group in model.encoder.groups}
    flags = {name: _NEW_LEVEL + name for name in (*model.schema.categorical, *labels)}

    def count(table: pa.Table) -> None:
        if model.schema.task is not None:
            counts["new_task"] += pc.sum(table["new_task"]).as_py()
        counts.update({flag: pc.sum(table[flag]).as_py() for flag in (*flags.values(), _FAR_OUT)})
        for name, earlier in labels.items():
            found = table[_NEW_LABEL + name].drop_null().unique().to_pylist()
            labels[name] = first_labels(earlier + found)

    compute = partial(_columns, scorer, kept, constants or {}, levels)
    unwritten = [_FAR_OUT, *flags.values(), *(_NEW_LABEL + name for name in labels)]
    rows = write_output(source, compute, output, count, unwritten)
    level_rows = {name: counts[flag] for name, flag in flags.items() if counts[flag]}
    return Scored(
        rows,
        counts["new_task"],
        sum(files.set_aside.values()),
        level_rows,
        labels,
        counts[_FAR_OUT],
    )


def open_to_score(
    locations: Sequence[Location], model: Model, options: ReadOptions, keep: tuple[str, ...] = ()
) -> FileSource:
    schema = model.schema.for_scoring(keep)
    return open_for_model(partial(_open, locations, options, model.encoder.time), schema, model)


def _open(
    locations: Sequence[Location], options: ReadOptions, time: str | None, schema: Schema
) -> FileSource:
    """As in training, a time column of text or numbers is parsed."""
    try:
        return open_files(locations, schema, options)
    except ColumnTypeError:
        if time is None or time not in schema.dates:
            raise
    dates = tuple(name for name in schema.dates if name != time)
    as_text = replace(schema, dates=dates, categorical=(*schema.categorical, time))
    rows = open_files(locations, as_text, options)
    dated = with_times(rows, time, options.with_remembered(schema.read_options))
    return replace(dated, schema=schema)


def _columns(
    model: Model,
    kept: Sequence[str],
    constants: Mapping[str, Any],
    levels: np.ndarray | None,
    block: Block,
) -> dict[str, Any]:
    scores, new, far_out = model.scored(block)
    given = {name: block.columns[VERBATIM + name] for name in kept}
    added = _by_name("prediction", model.tasks, model.prediction(scores))
    if model.classes is not None and model.calibration is not None:
        labels = model.tasks if model.columns_are_tasks else model.classes
        added |= _by_name("probability", labels, model.probability(scores, model.task_codes(block)))
    elif model.classes is not None:
        labels = model.tasks if model.columns_are_tasks else model.classes
        added |= _by_name("score", labels, model.decision(scores))
    if levels is not None:
        quantiles = np.moveaxis(intervals.quantiles(levels, model, block, scores), -1, 0)
        for level, values in zip(levels, quantiles, strict=True):
            added |= _by_name(f"quantile_{level}", model.tasks, values)
    if model.schema.task is not None:
        given[model.schema.task] = block.columns.get(VERBATIM, block.task)
        added["new_task"] = new
    added |= _new_level_columns(model, block) | {_FAR_OUT: far_out}
    added |= {name: pa.repeat(value, len(block)) for name, value in constants.items()}
    if taken := given.keys() & added.keys():
        raise SettingsError(f"column {min(taken)!r} cannot be kept: the scores have one so called")
    return given | added


def _new_level_columns(model: Model, block: Block) -> dict[str, Any]:
    unseen, none = model.encoder.unseen_levels(block), np.zeros(len(block), bool)
    columns: dict[str, Any] = {
        _NEW_LEVEL + name: unseen.get(name, none) for name in model.schema.categorical
    }
    for name, new in new_levels(model, block).items():
        columns[f"new_level_{name}"] = columns[_NEW_LEVEL + name] = new.rows
        texts = pa.array(level_texts(new.labels), pa.string())
        columns[_NEW_LABEL + name] = texts.take(pa.array(new.rows.cumsum() - 1, mask=~new.rows))
    return columns


def _by_name(prefix: str, labels: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    if values.ndim == 1:
        return {prefix: values}
    return {f"{prefix}_{label}": column for label, column in zip(labels, values.T, strict=True)}

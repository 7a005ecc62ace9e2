"""Batch scoring: a model's predictions for files, beside the columns that identify each row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, SettingsError
from mtl_dask.io.files import FileSource, ReadOptions, open_files
from mtl_dask.io.formats.options import DEFAULTS
from mtl_dask.io.formats.source import VERBATIM
from mtl_dask.io.output import require_room_for_output, write_output
from mtl_dask.model import Model
from mtl_dask.storage.folder import Folder, Location


class Scored(NamedTuple):
    rows: int
    new_task_rows: int
    #: Rows that have no score, because they have no task.
    set_aside: int


def score_files(
    model: Model,
    locations: Sequence[Location],
    output: Folder,
    keep: Sequence[str] = (),
    options: ReadOptions = DEFAULTS,
    constants: Mapping[str, Any] | None = None,
) -> Scored:
    """Write the kept columns, the task, the prediction, a new-task flag and any constants."""
    require_room_for_output(output, locations)
    kept = tuple(dict.fromkeys(name for name in keep if name != model.schema.task))
    files = open_files(locations, model.schema.for_scoring(kept), options)
    source, counts = follow_labels(files, model), Counter[str]()

    def count(table: pa.Table) -> None:
        if model.schema.task is not None:
            counts["new"] += pc.sum(table["new_task"]).as_py()

    compute = partial(_columns, model.for_workers(), kept, constants or {})
    rows = write_output(source, compute, output, count)
    return Scored(rows, counts["new"], sum(files.set_aside.values()))


def follow_labels(source: Source, model: Model) -> Source:
    """Give task ids from text files the type of the model's, since text has none of its own."""
    if not isinstance(source, FileSource) or not source.is_untyped(source.schema.task):
        return source
    if model.tasks.dtype == object:
        return source.map(partial(_text_ids, frozenset(model.tasks)))
    if model.tasks.dtype.kind not in "iu":
        return source
    # Stands for every id that is no integer, and so is new.
    unused = np.setdiff1d(np.arange(len(model.tasks) + 1), model.tasks)[0]
    refuse = model.parameters.get("unknown_task") == "error"
    return source.map(partial(_integer_ids, None if refuse else int(unused)))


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
    numbers = [_integer(text.removesuffix(".0")) for text in task.categories]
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


def _columns(
    model: Model, kept: Sequence[str], constants: Mapping[str, Any], block: Block
) -> dict[str, Any]:
    scores, new = model.score(block)
    given = {name: block.columns[VERBATIM + name] for name in kept}
    added = _by_name("prediction", model.tasks, model.prediction(scores))
    if model.classes is not None and model.calibration is not None:
        labels = model.tasks if model.columns_are_tasks else model.classes
        added |= _by_name("probability", labels, model.probability(scores, model.task_codes(block)))
    elif model.classes is not None:
        labels = model.tasks if model.columns_are_tasks else model.classes
        added |= _by_name("score", labels, model.decision(scores))
    if model.schema.task is not None:
        given[model.schema.task] = block.columns.get(VERBATIM, block.task)
        added["new_task"] = new
    added |= {name: pa.repeat(value, len(block)) for name, value in constants.items()}
    if taken := given.keys() & added.keys():
        raise SettingsError(f"column {min(taken)!r} cannot be kept: the scores have one so called")
    return given | added


def _by_name(prefix: str, labels: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    if values.ndim == 1:
        return {prefix: values}
    return {f"{prefix}_{label}": column for label, column in zip(labels, values.T, strict=True)}

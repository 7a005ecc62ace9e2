"""Batch scoring: a model's predictions for files, beside the columns that identify each row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.block import Block
from mtl_dask.errors import SettingsError
from mtl_dask.io.files import ReadOptions, open_files
from mtl_dask.io.formats.options import DEFAULTS
from mtl_dask.io.formats.source import VERBATIM
from mtl_dask.io.matching import follow_labels
from mtl_dask.io.output import require_room_for_output, write_output
from mtl_dask.model import Model
from mtl_dask.storage.folder import Folder, Location

#: Goes before a category's name: the rows whose level is new, which are counted but not written.
_NEW_LEVEL = "new level:"


class Scored(NamedTuple):
    rows: int
    new_task_rows: int
    #: Rows that have no score, because they have no task.
    set_aside: int
    #: For each category, the rows whose level was not in training, and got the training mean.
    new_level_rows: dict[str, int]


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
    flags = {name: _NEW_LEVEL + name for name in model.schema.categorical}

    def count(table: pa.Table) -> None:
        if model.schema.task is not None:
            counts["new_task"] += pc.sum(table["new_task"]).as_py()
        counts.update({flag: pc.sum(table[flag]).as_py() for flag in flags.values()})

    compute = partial(_columns, model.for_workers(), kept, constants or {})
    rows = write_output(source, compute, output, count, unwritten=list(flags.values()))
    new_levels = {name: counts[flag] for name, flag in flags.items() if counts[flag]}
    return Scored(rows, counts["new_task"], sum(files.set_aside.values()), new_levels)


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
    unseen, none = model.encoder.unseen_levels(block), np.zeros(len(block), bool)
    added |= {_NEW_LEVEL + name: unseen.get(name, none) for name in model.schema.categorical}
    added |= {name: pa.repeat(value, len(block)) for name, value in constants.items()}
    if taken := given.keys() & added.keys():
        raise SettingsError(f"column {min(taken)!r} cannot be kept: the scores have one so called")
    return given | added


def _by_name(prefix: str, labels: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    if values.ndim == 1:
        return {prefix: values}
    return {f"{prefix}_{label}": column for label, column in zip(labels, values.T, strict=True)}

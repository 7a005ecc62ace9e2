"""Scored rows that had a task, a level or a mean which training did not have."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block, Column
from mtl_dask.errors import FarOutWarning, NewLevelWarning, NewTaskWarning
from mtl_dask.features.levels import level_texts
from mtl_dask.model.linear import Model, Scores

#: A warning names so many of a group's new levels, and cuts each to this length.
MOST_NAMED, LONGEST_NAME = 5, 60


class NewLevels(NamedTuple):
    """Which rows have a level of some group that training did not have, and those rows' labels."""

    rows: np.ndarray
    labels: Column


def new_levels(model: Model, block: Block) -> dict[str, NewLevels]:
    """For raw rows, by group."""
    tables, found = {effects.group: effects for effects in model.effects}, {}
    for group in model.encoder.groups:
        labels = group.labels(block, model.schema.task, training=False)
        rows = tables[group.name].codes(labels, block) < 0
        found[group.name] = NewLevels(rows, labels[rows])
    return found


def first_labels(labels: Iterable[object]) -> list[str]:
    """The least as text, and one more than a warning names if there are more."""
    return sorted(level_texts(pd.unique(np.asarray(labels, object))))[: MOST_NAMED + 1]


class Unseen(NamedTuple):
    task_rows: int
    #: By category or group.
    level_rows: Counter[str]
    #: By group: the `first_labels` of its new levels.
    labels: Mapping[str, list[str]]
    far_out_rows: int

    @classmethod
    def of(cls, model: Model, block: Block, scores: Scores) -> "Unseen":
        groups = new_levels(model, block)
        masks = model.encoder.unseen_levels(block) | {
            name: new.rows for name, new in groups.items()
        }
        return cls(
            int(scores.new_task.sum()),
            Counter({name: int(mask.sum()) for name, mask in masks.items()}),
            {name: first_labels(new.labels) for name, new in groups.items()},
            int(scores.far_out.sum()),
        )

    @classmethod
    def total(cls, parts: Iterable["Unseen"]) -> "Unseen":
        task_rows, level_rows, labels = 0, Counter[str](), dict[str, list[str]]()
        far_out_rows = 0
        for part in parts:
            far_out_rows += part.far_out_rows
            task_rows += part.task_rows
            level_rows += part.level_rows
            for name, own in part.labels.items():
                labels[name] = first_labels([*labels.get(name, ()), *own])
        return cls(task_rows, level_rows, labels, far_out_rows)

    def warn(self) -> None:
        if rows := self.task_rows:
            message = f"{rows:,} row(s) of tasks that were not seen in fit got the shared model"
            message += " and their groups' effects" * bool(self.labels)
            warnings.warn(message, NewTaskWarning, stacklevel=5)
        if rows := self.far_out_rows:
            message = (
                f"{rows:,} row(s) would have got a mean far beyond those of the training rows, "
                "and got the nearest bound: look for wrong values among their features"
            )
            warnings.warn(message, FarOutWarning, stacklevel=5)
        for name, rows in (+self.level_rows).items():
            message = f"{rows:,} row(s) with a level of {name!r} that was not seen in fit got "
            if name in self.labels:
                named = [repr(label[:LONGEST_NAME]) for label in self.labels[name]]
                more = " and others" * (len(named) > MOST_NAMED)
                message += f"a zero effect for it: {', '.join(named[:MOST_NAMED])}{more}"
            else:
                message += "the training mean"
            warnings.warn(message, NewLevelWarning, stacklevel=5)

"""Scored rows that had a task or a level which training did not have."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.errors import NewLevelWarning, NewTaskWarning
from mtl_dask.model.linear import Model


class Unseen(NamedTuple):
    task_rows: int
    #: By column.
    level_rows: Counter[str]

    @classmethod
    def of(cls, model: Model, block: Block, new_task: np.ndarray) -> "Unseen":
        masks = model.encoder.unseen_levels(block)
        masks |= model.new_levels(block)
        return cls(int(new_task.sum()), Counter({name: int(masks[name].sum()) for name in masks}))

    @classmethod
    def total(cls, parts: Iterable["Unseen"]) -> "Unseen":
        task_rows, level_rows = 0, Counter[str]()
        for part in parts:
            task_rows += part.task_rows
            level_rows += part.level_rows
        return cls(task_rows, level_rows)

    def warn(self) -> None:
        if rows := self.task_rows:
            message = f"{rows:,} row(s) of tasks that were not seen in fit got the shared model"
            warnings.warn(message, NewTaskWarning, stacklevel=5)
        for name, rows in (+self.level_rows).items():
            message = (
                f"{rows:,} row(s) with a level of {name!r} that was not seen in fit "
                "got the training mean"
            )
            warnings.warn(message, NewLevelWarning, stacklevel=5)

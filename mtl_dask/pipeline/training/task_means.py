"""The baseline that uses no features: each task's own mean, or its class rates."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from mtl_dask.core.block import Block, as_numbers
from mtl_dask.core.labels import positive_classes
from mtl_dask.engine.source import Source
from mtl_dask.estimators.passes import OnePass
from mtl_dask.model import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.held_out import targets_alone


def task_means(source: Source, statistics: Statistics | None, like: Model) -> Model:
    """A model that takes the rows that `like` does. A new task gets the mean of all rows.

    Any statistics of the rows by task spare a pass over them.
    """
    family = like.family if like.family and like.family.link == "log" else None
    if statistics is None or family:
        rows = source.map(Block.exposed).map(_per_exposure) if family else source
        rows = rows.map(_without_features, replace(rows.schema, numeric=()))
        statistics = OnePass(like.encoder, like.classes is not None).scan(rows)
    moments = statistics.view(targets_alone).gathered()
    weight, tasks = moments.cells.weight, len(moments.tasks)
    if moments.n_targets:
        values = moments.cells.mean + moments.origin
        # The columns of a 2-D y of classes hold ±1.
        values = values if like.classes is None else (values + 1) / 2
    else:
        values = np.eye(len(moments.classes))[moments.label][:, positive_classes(moments.classes)]
    sums = np.column_stack([np.bincount(moments.task, weight * v, tasks) for v in values.T])
    totals = np.bincount(moments.task, weight, tasks)[:, None]
    overall = sums.sum(axis=0) / totals.sum()
    # Under a link, one more row at the overall rate, or a task's zero would cost without bound.
    row = weight.sum() / moments.rows.sum() if family or like.classes is not None else 0.0
    levels, calibration = np.vstack([(sums + row * overall) / (totals + row), overall]), None
    if family:
        levels = np.log(levels.clip(1e-12))
    elif like.classes is not None:
        levels = logit(levels.clip(1e-12, 1 - 1e-12))
        calibration = np.tile([1.0, 0.0], (levels.shape[1], 1))
    return Model(
        like.estimator,
        like.parameters,
        replace(like.encoder, groups=()),
        like.tasks if like.columns_are_tasks else moments.tasks,
        Coefficients(np.zeros((*levels.shape, len(like.encoder.names))), levels),
        like.classes,
        calibration,
        family=family,
    )


def _per_exposure(block: Block) -> Block:
    """A log link's offset is the log of an exposure."""
    if block.offset is None:
        return block
    exposure, y = np.exp(block.offset), as_numbers(block.y, "the target")
    return replace(block, y=y / exposure, weight=block.weights * exposure, offset=None)


def _without_features(block: Block) -> Block:
    return replace(block, X=np.empty((len(block), 0)))

"""A model's coefficients as tidy tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.errors import DataError
from mtl_dask.model.deferred import resolved
from mtl_dask.model.linear import Model
from mtl_dask.model.terms import INTERCEPT

Labels = Sequence[Any] | np.ndarray

#: What a sparse model makes of a feature in a task, by (block part ≠ 0) + 2 (sparse part ≠ 0).
ROLES = ("unused", "shared", "own", "both")


def coefficient_table(model: Model, tasks: Labels | None = None) -> pd.DataFrame:
    """A row for each task (or each given one), class beyond two, and feature, in original units.

    `coefficient` is `shared` + `deviation`. A model that knows its uncertainty adds
    `coefficient_se`, `shared_se` and `deviation_se`, and a sparse model adds `role`.
    """
    codes = np.arange(len(model.tasks)) if tasks is None else _codes(model, tasks)
    slopes, intercepts = model.coefficients
    coefficient, shared = (
        np.concatenate([slopes[rows], intercepts[rows, :, None]], axis=2) for rows in (codes, [-1])
    )
    shared = shared.repeat(len(codes), axis=0)
    if sparse := "block_coef" in model.details:
        shared[..., :-1] = model.details["block_coef"][codes]
    values = {"coefficient": coefficient, "shared": shared, "deviation": coefficient - shared}
    if (uncertainty := resolved(model.uncertainty)) is not None:
        values["coefficient_se"] = uncertainty.standard_errors(codes)
        values["shared_se"] = uncertainty.standard_errors(np.full(len(codes), -1))
        values["deviation_se"] = uncertainty.standard_errors(codes, of_deviations=True)

    task, output, feature = np.indices(coefficient.shape).reshape(3, -1)
    columns: dict[str, Any] = {"task": pd.Index(model.tasks[codes]).take(task)}
    if model.classes is not None and len(model.classes) > 2:
        columns["class"] = pd.Index(model.classes).take(output)
    columns["feature"] = pd.Index([*model.encoder.names, INTERCEPT]).take(feature)
    columns |= {name: array.ravel() for name, array in values.items()}
    if sparse:
        # Intercepts are never shared.
        role = np.full(coefficient.shape, ROLES.index("own"))
        role[..., :-1] = (shared[..., :-1] != 0) + 2 * (model.details["sparse_coef"][codes] != 0)
        columns["role"] = pd.Index(ROLES).take(role.ravel())
    return pd.DataFrame(columns, copy=False)


def feature_table(model: Model) -> pd.DataFrame:
    """A row for each class beyond two and feature: what is shared, and how much the tasks differ.

    `task_sd` is the learned standard deviation of the true coefficients. `lowest` and `highest`
    are of the fitted ones. A sparse model names the tasks that have a part of their own.
    """
    first = coefficient_table(model, model.tasks[:1])
    table = first.filter(["class", "feature", "shared", "shared_se"])
    slopes, intercepts = (array[:-1] for array in model.coefficients)

    def column(of_slopes: np.ndarray, of_intercepts: Any) -> np.ndarray:
        last = np.broadcast_to(of_intercepts, len(of_slopes))
        return np.column_stack([of_slopes, last]).ravel()

    if "task_covariance" in model.details:
        table["task_sd"] = np.sqrt(np.einsum("kii->ki", model.details["task_covariance"])).ravel()
    table["lowest"] = column(slopes.min(axis=0), intercepts.min(axis=0))
    table["highest"] = column(slopes.max(axis=0), intercepts.max(axis=0))
    if "block_coef" in model.details:
        shared, own = model.details["block_coef"].any(axis=0), model.details["sparse_coef"] != 0
        table = table.drop(columns="shared")
        table["role"] = pd.Index(ROLES).take(column(shared + 2 * own.any(axis=0), 2))
        owners = [
            [_some(model.tasks[mask]) for mask in output] for output in np.moveaxis(own, 0, 2)
        ]
        table["own_tasks"] = column(np.array(owners, object), "all")
    return table


def _some(tasks: np.ndarray) -> str:
    more = f" and {len(tasks) - 3:,} more" if len(tasks) > 3 else ""
    return ", ".join(map(str, tasks[:3])) + more


def _codes(model: Model, tasks: Labels) -> np.ndarray:
    """Tasks are matched as text, as they are typed on a command line."""
    tasks = [tasks] if np.isscalar(tasks) else list(tasks)
    known = pd.Index(model.tasks).astype(str)
    codes = known.get_indexer([str(task) for task in tasks])
    if (codes < 0).any():
        raise DataError(
            f"the model has no task {str(tasks[int(codes.argmin())])!r}; "
            f"its {len(known):,} tasks begin {', '.join(known[:5])}"
        )
    return codes

"""A model's coefficients as one tidy table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.errors import DataError
from mtl_dask.model.deferred import resolved
from mtl_dask.model.linear import Model

INTERCEPT = "(intercept)"
#: What a sparse model makes of a feature in a task, by (block part ≠ 0) + 2 (sparse part ≠ 0).
ROLES = ("unused", "shared", "own", "both")


def coefficient_table(model: Model, tasks: Sequence[Any] | None = None) -> pd.DataFrame:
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


def _codes(model: Model, tasks: Sequence[Any]) -> np.ndarray:
    """Tasks are matched as text, as they are typed on a command line."""
    known = pd.Index(model.tasks).astype(str)
    codes = known.get_indexer([str(task) for task in tasks])
    if (codes < 0).any():
        raise DataError(
            f"the model has no task {str(tasks[codes.argmin()])!r}; "
            f"its {len(known):,} tasks begin {', '.join(known[:5])}"
        )
    return codes

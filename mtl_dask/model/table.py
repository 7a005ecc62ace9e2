"""A model's coefficients as tidy tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.errors import DataError, SettingsError
from mtl_dask.model.curves import Curve, curves
from mtl_dask.model.deferred import resolved
from mtl_dask.model.effects import Effects, parents
from mtl_dask.model.linear import Model
from mtl_dask.model.terms import INTERCEPT, NOISE, variance_table

Labels = Sequence[Any] | np.ndarray

#: What a sparse model makes of a feature in a task, by (block part ≠ 0) + 2 (sparse part ≠ 0).
ROLES = ("unused", "shared", "own", "both")


def coefficient_table(
    model: Model, tasks: Labels | None = None, group: str | None = None
) -> pd.DataFrame:
    """A row for each task (or each given one), class beyond two, and feature, in original units.

    `coefficient` is `shared` + `deviation`, + `inherited` from any groups that hold the task. A
    model that knows its uncertainty adds `coefficient_se`, `shared_se` and `deviation_se`, and a
    sparse model adds `role`. A curve has a row for each `knot`. With a `group`, the rows are those
    of its levels, which `tasks` then names.
    """
    group = model.task_group if group is None else group
    labels, of_tasks = level_labels(model, group), group == model.task_group
    noun = "task" if of_tasks else "level"
    codes = np.arange(len(labels)) if tasks is None else _codes(labels, tasks, noun)
    bends, linear = curves(model), len(model.encoder.names) + 1
    values = _task_values(model, codes, bends) if of_tasks else _values(model, group, codes, bends)
    shape = values["coefficient"].shape
    if of_tasks and (uncertainty := resolved(model.uncertainty)) is not None:
        errors = {
            "coefficient_se": uncertainty.standard_errors(codes),
            "shared_se": uncertainty.standard_errors(np.full(len(codes), -1)),
            "deviation_se": uncertainty.standard_errors(codes, of_deviations=True),
        }
        of_knots = np.full((*shape[:2], shape[2] - linear), np.nan)
        values |= {name: np.dstack([each, of_knots]) for name, each in errors.items()}

    level, output, feature = np.indices(shape).reshape(3, -1)
    columns: dict[str, Any] = {noun: pd.Index(labels[codes]).take(level)}
    if model.classes is not None and len(model.classes) > 2:
        columns["class"] = pd.Index(model.classes).take(output)
    names = [*model.encoder.names, INTERCEPT, *(c.name for c in bends for _ in c.knots)]
    columns["feature"] = pd.Index(names).take(feature)
    if bends:
        columns["knot"] = np.concatenate([[np.nan] * linear, *(c.knots for c in bends)])[feature]
    columns |= {name: array.ravel() for name, array in values.items()}
    if "block_coef" in model.details:
        # Intercepts are never shared.
        role, own = np.full(shape, ROLES.index("own")), model.details["sparse_coef"][codes]
        role[..., :-1] = (values["shared"][..., :-1] != 0) + 2 * (own != 0)
        columns["role"] = pd.Index(ROLES).take(role.ravel())
    return pd.DataFrame(columns, copy=False)


def level_labels(model: Model, group: str) -> np.ndarray:
    """The sorted levels of the tasks or of a group."""
    known = {model.task_group: model.tasks} | {e.group: e.labels for e in model.effects if e.group}
    if group not in known:
        raise SettingsError(f"the model has no group {group!r}; its groups are {list(known)}")
    return known[group]


def _task_values(model: Model, codes: np.ndarray, bends: list[Curve]) -> dict[str, np.ndarray]:
    if model.effects:
        return _values(model, model.task_group, codes, bends)
    slopes, intercepts = model.coefficients
    coefficient, shared = (np.dstack([slopes[rows], intercepts[rows]]) for rows in (codes, [-1]))
    shared = shared.repeat(len(codes), axis=0)
    if "block_coef" in model.details:
        shared[..., :-1] = model.details["block_coef"][codes]
    return {"coefficient": coefficient, "shared": shared, "deviation": coefficient - shared}


def _values(
    model: Model, group: str, codes: np.ndarray, bends: list[Curve]
) -> dict[str, np.ndarray]:
    """Each (codes, outputs, entries): the slopes, the intercept, then the curves' knots."""

    def of_levels(table: Effects, levels: np.ndarray) -> np.ndarray:
        own, features = table.coefficients.of_tasks(levels), len(model.encoder.names)
        slopes, linear = np.zeros((*own.intercepts.shape, features)), table.columns < features
        slopes[..., table.columns[linear]] = own.slopes[..., linear]
        return np.dstack([slopes, own.intercepts, *(c.values(table, levels) for c in bends)])

    parts = {"shared": of_levels(model.tables[""], 0 * codes)}
    if above := [of_levels(table, own[codes]) for table, own in parents(model.tables, group)]:
        parts["inherited"] = np.sum(above, axis=0)
    parts["deviation"] = of_levels(model.tables[group], codes)
    return {"coefficient": np.sum(list(parts.values()), axis=0), **parts}


def variation_table(model: Model) -> pd.DataFrame:
    """The groups' variances and the noise's, the largest first, and each one's `share` in a row.

    Under a link the shares are of the predictor's variance, in which the noise has no part.
    """
    noise = model.noise if model.family is None or model.family.link == "identity" else None
    table = variance_table([term for term in model.terms if term.group], noise, model.classes)
    if noise is not None:
        table.loc[table["group"] == NOISE, "effect_sd"] /= np.sqrt(noise.row_weight)
    variance = table["effect_sd"] ** 2
    classes = table.get("class", np.zeros(len(table)))
    table["share"] = variance / variance.groupby(classes).transform("sum")
    by = table.columns.intersection(["class", "share"])
    return table.sort_values(list(by), ascending=list(by == "class"), ignore_index=True)


def variation_summary(model: Model) -> str:
    """Each grouping's share of the variation, in a sentence."""
    shares = variation_table(model).groupby("group")["share"].sum()
    places = [
        f"{share:.0%} " + ("in the noise" if group == NOISE else f"between levels of {group}")
        for group, share in (shares / shares.sum()).sort_values(ascending=False).items()
    ]
    linked = model.family is not None and model.family.link != "identity"
    what = "the linear predictor's variance" if linked else "the variance"
    return f"Beyond the shared effects, {what} lies {', '.join(places)}."


def error_caveat(model: Model) -> str | None:
    """Why a model's standard errors are approximate, where they are."""
    chain = {"", model.task_group}
    if model.effects:
        chain |= {table.group for table, _ in parents(model.tables, model.task_group)}
    reasons = []
    if any(each.group not in chain for each in model.effects):
        reasons.append("some groups do not hold the tasks whole")
    if model.family is not None and model.family.link != "identity":
        reasons.append(f"they take the posterior under the {model.family.link} link to be Gaussian")
    elif model.classes is not None:
        reasons.append("they describe a regression on ±1")
    return f"Standard errors are approximate: {', and '.join(reasons)}." if reasons else None


def shared_table(model: Model) -> pd.DataFrame:
    """A row for each class beyond two and feature, the intercept last: what the tasks share."""
    first = coefficient_table(model, model.tasks[:1])
    linear = first[first["knot"].isna()] if "knot" in first else first
    return linear.filter(["class", "feature", "shared", "shared_se"]).reset_index(drop=True)


def feature_table(model: Model) -> pd.DataFrame:
    """A row for each class beyond two and feature: what is shared, and how much the tasks differ.

    `task_sd` is the learned standard deviation of the true coefficients. `lowest` and `highest`
    are of the fitted ones. A sparse model names the tasks that have a part of their own.
    """
    table = shared_table(model)
    slopes, intercepts = (array[:-1] for array in model.task_totals)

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


def _codes(labels: np.ndarray, tasks: Labels, noun: str) -> np.ndarray:
    """Labels are matched as text, as they are typed on a command line."""
    tasks = [tasks] if np.isscalar(tasks) else list(tasks)
    known = pd.Index(labels).astype(str)
    codes = known.get_indexer([str(task) for task in tasks])
    if (codes < 0).any():
        raise DataError(
            f"the model has no {noun} {str(tasks[int(codes.argmin())])!r}; "
            f"its {len(known):,} {noun}s begin {', '.join(known[:5])}"
        )
    return codes

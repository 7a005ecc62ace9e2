"""The sections on what the model learned: its penalties and its coefficients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.model import Model
from mtl_dask.model.details import penalties
from mtl_dask.model.table import error_caveat, shared_table
from mtl_dask.moments import Moments
from mtl_dask.report import figures
from mtl_dask.report.section import METRIC_NAMES, Bar, Section, counted, written
from mtl_dask.selection.search import SearchResult
from mtl_dask.selection.surface import likelihood_surface

PENALTIES = {"nu": "ν", "lam": "λ", "lambda_b": "λ block", "lambda_s": "λ sparse"}
MOST_COEFFICIENTS, MOST_NAMES = 40, 4


def tuning_section(model: Model, search: SearchResult | None, moments: Moments | None) -> Section:
    if search is not None:
        metric, best = METRIC_NAMES[search.scoring], search.best
        chosen = " and ".join(f"{PENALTIES[n]} = {v:.4g}" for n, v in search.best_params.items())
        text = (
            f"The search scored {counted(len(search.candidates), 'candidate')} "
            f"on {search.splitting}. "
            f"{metric} is best, at {written(search.means[best])}, with {chosen}. "
            f"{search.edge or ''}"
        )
        figure = figures.surface(search.candidates, search.means, best, metric, search.sign)
        return Section("Tuning", text, figure=figure)

    sizes = penalties(model.details)
    is_proximal = {"pooling", "covariance"} <= model.parameters.keys()
    is_unweighted = model.parameters.get("class_weight") is None
    by_likelihood = (is_proximal and is_unweighted) or model.estimator == "MultiTaskLogistic"
    how = "by maximum marginal likelihood" if by_likelihood else "on held-out rows"
    ways: dict[str, list[str]] = {}
    for name, size in sizes.items():
        # A penalty that is left out altogether is infinite.
        auto = model.parameters.get(name) == "auto" and np.isfinite(size)
        way = f"Chosen {how}" if auto else "Fixed"
        ways.setdefault(way, []).append(f"{PENALTIES[name]} = {size:.4g}")
    text = " ".join(f"{way}: {' and '.join(values)}." for way, values in ways.items())
    if tried := model.details.get("validation"):
        labels, chosen_sizes = [PENALTIES[name] for name in sizes], list(sizes.values())
        figure = figures.paths(np.asarray(tried["penalties"]), tried["loss"], chosen_sizes, labels)
        return Section("Tuning", text, figure=figure)
    if moments is None or (surface := likelihood_surface(model, moments)) is None:
        return Section("Tuning", text)
    text += " The surface is the marginal likelihood of other values"
    text += f", on a sample of {surface.tasks:,} tasks" * (surface.tasks < len(model.tasks))
    text += ". Darker is more likely."
    points, label = surface.points, "log₁₀(1 + deviance above the least)"
    figure = figures.surface(
        points, np.log10(1 + points["deviance"].to_numpy()), len(points) // 2, label, -1
    )
    return Section("Tuning", text, figure=figure)


def coefficient_sections(model: Model) -> Iterator[Section]:
    yield _coefficients(model)
    if "block_coef" in model.details:
        yield _roles(model)


def _coefficients(model: Model) -> Section:
    """A row for each class and feature, with the range of the tasks' own coefficients."""
    slopes, intercepts = (array[:-1] for array in model.task_totals)
    table = shared_table(model)
    sizes = np.c_[np.einsum("tkj,tkj->kj", slopes, slopes), np.full(slopes.shape[1], np.inf)]
    shown = np.sort(np.argsort(-sizes.ravel(), kind="stable")[:MOST_COEFFICIENTS])
    rows = []
    for position in shown:
        output, feature = divmod(position, sizes.shape[1])
        values = intercepts[:, output] if feature == slopes.shape[2] else slopes[:, output, feature]
        low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
        found = table.iloc[position]
        row: dict[str, Any] = {"Class": str(found["class"])} if "class" in found else {}
        row["Feature"] = found["feature"]
        if "block_coef" not in model.details and model.parameters.get("pooling") != "none":
            row["Shared"] = found["shared"]
            row |= {"± s.e.": found["shared_se"]} if "shared_se" in found else {}
        start, span = min(low, 0), max(high, 0) - min(low, 0) or 1
        bar = Bar(*((value - start) / span for value in (low, high, middle, 0)))
        rows.append(row | {"Tasks: 5%": low, "median": middle, "95%": high, "Beside zero": bar})
    text = (
        "In the features' own units. Each bar spans the middle 90% of the tasks, on its own scale."
    )
    if model.family is not None and model.family.link != "identity":
        text += f" They act through the {model.family.link} link."
    if "shared_se" in table and (caveat := error_caveat(model)):
        text += f" {caveat}"
    if len(shown) < len(table):
        text += f" These are the largest {len(shown)} of {len(table):,}; mtl-dask explain has all."
    return Section("Coefficients", text, rows)


def _roles(model: Model) -> Section:
    block, own = (
        (part != 0).any(axis=1)
        for part in (model.details["block_coef"], model.details["sparse_coef"])
    )
    shared, owners = block.any(axis=0), own.sum(axis=0)
    used, rows = np.flatnonzero(shared | (owners > 0)), []
    # Alternate, so that a table that is cut short still shows both kinds.
    rank = np.where(shared, shared.cumsum(), (~shared & (owners > 0)).cumsum())[used]
    shown = used[np.argsort(rank, kind="stable")[:MOST_COEFFICIENTS]]
    for feature in sorted(shown, key=lambda feature: (not shared[feature], feature)):
        names = ", ".join(pd.Index(model.tasks[own[:, feature]][:MOST_NAMES]).astype(str))
        more = f" and {owners[feature] - MOST_NAMES:,} more" * int(owners[feature] > MOST_NAMES)
        role = "one task" if owners[feature] == 1 else f"{owners[feature]:,} tasks"
        rows.append(
            {
                "Feature": model.encoder.names[feature],
                "Used by": "all tasks (shared)" if shared[feature] else role,
                "Tasks with a part of their own": names + more or None,
            }
        )
    single = int((~shared & (owners == 1)).sum())
    text = (
        f"Of {counted(len(shared), 'feature')}: {shared.sum():,} shared, "
        f"{single:,} used by one task, "
        f"{len(used) - shared.sum() - single:,} by several, "
        f"and {len(shared) - len(used):,} unused."
    )
    text += f" The table shows {len(shown)} of them." * (len(shown) < len(used))
    return Section("Shared and task-specific features", text, rows)

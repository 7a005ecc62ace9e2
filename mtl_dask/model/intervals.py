"""How far a new outcome may be from its prediction: noise, coefficient error and new levels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri, softmax

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense, select_columns
from mtl_dask.errors import LimitError, SettingsError
from mtl_dask.features.periods import TIME
from mtl_dask.model.curves import curves
from mtl_dask.model.deferred import resolved
from mtl_dask.model.distributions import POINTS, Outcomes
from mtl_dask.model.effects import Effects, parents
from mtl_dask.model.linear import Model
from mtl_dask.model.uncertainty import Uncertainty

Codes = Mapping[str, np.ndarray]
#: With fewer tasks than this, a new one's effect is taken to be Gaussian.
FEWEST_TASKS = 10


def checked_levels(quantiles: Any) -> np.ndarray:
    problem = f"quantiles must be numbers above 0 and below 1, such as 0.05, not {quantiles!r}"
    try:
        levels = np.array(quantiles, float, ndmin=1)
    except (TypeError, ValueError) as error:
        raise SettingsError(problem) from error
    if levels.ndim > 1 or not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise SettingsError(problem)
    return levels


def uncertainty_for_intervals(model: Model) -> Uncertainty | None:
    """None for a model that does without, by the typical variance of each level."""
    if model.classes is not None:
        raise SettingsError("a classifier has no quantiles: it gives probabilities")
    if (uncertainty := resolved(model.uncertainty)) is None and not model.effects:
        reason = model.details.get("no_uncertainty", f"{model.estimator} does not estimate it")
        raise LimitError(f"this model has no uncertainty: {reason}")
    return uncertainty


def quantiles(levels: np.ndarray, model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
    """(rows, levels) for raw rows, given their scores; after a 2-D y, (rows, tasks, levels)."""
    if model.family is None or model.family.link == "identity":
        found = scores[..., None] + deviations(model, block)[..., None] * ndtri(levels)
        return found if model.columns_are_tasks else found[:, 0]
    distribution = outcomes(model, block)
    return np.column_stack([distribution.quantile(level) for level in levels])


def deviations(model: Model, block: Block) -> np.ndarray:
    """With no link: the standard deviation of each outcome about its score."""
    variance, ahead, noise = _variances(model, block)
    typical = model.noise or resolved(model.uncertainty)
    assert typical is not None
    return np.sqrt(variance + ahead + noise / typical.row_weight)


def outcomes(model: Model, block: Block) -> Outcomes:
    """Under a log link."""
    assert model.family is not None
    assert model.noise is not None
    variance, ahead, dispersion = (each[:, 0] for each in _variances(model, block))
    prediction, weight = model.predictor(block), model.noise.row_weight
    eta = model.held(prediction.eta, block)[:, 0]
    is_new = prediction.codes[model.task_group] < 0
    effects: tuple[float, ...] = ()
    if is_new.any() and model.averaged and len(model.tasks) >= FEWEST_TASKS:
        effects, replaced = _task_effects(model)
        variance = np.maximum(variance - replaced * is_new, 0)
    # A score allows for a typical row's variance, and an outcome for its own row's.
    found = Outcomes(
        model.family,
        eta + variance / 2,
        variance + ahead,
        dispersion,
        weight,
        open_chance=np.exp(prediction.closure[:, 0]),
        is_new=is_new if effects else None,
        effects=effects,
    )
    # Counts vary at least as much as Poisson's, so what varies far less is a rate.
    are_rates = found.are_counts and 2 * model.noise.dispersion[0] < weight
    return replace(found, unit=1 / weight) if are_rates else found


def _task_effects(model: Model) -> tuple[tuple[float, ...], float]:
    """The known tasks' quantiles at the `POINTS`, and the variance that those stand for."""
    assert model.centre is not None
    table = model.tables[model.task_group]
    slopes, intercepts = table.coefficients.of_tasks(slice(-1))
    effects = intercepts[:, 0] + slopes[:, 0] @ model.centre[table.columns]
    # Their own errors stay Gaussian. Those of tasks that had only zeros hardly matter.
    error = softmax(effects) @ table.variance[:-1, 0]
    scores = ndtri(np.arange(1, len(effects) + 1) / (len(effects) + 1))
    effects = np.sort(effects)
    quantiles = np.interp(POINTS, scores, effects)
    # Each tail goes on as the outer quarter of the tasks does.
    quarter = len(effects) // 4
    for end, inner in (0, quarter), (-1, -1 - quarter):
        beyond = np.maximum(np.abs(POINTS) - scores[-1], 0) * (POINTS * scores[end] > 0)
        quantiles += beyond * (effects[end] - effects[inner]) / abs(scores[end] - scores[inner])
    own = (t for t in model.terms if t.group == model.task_group and len(model.centre) in t.columns)
    return tuple(quantiles), sum(term.effect_sd[0] ** 2 for term in own) - error


def _variances(model: Model, block: Block) -> list[np.ndarray]:
    """Each (rows, scores): the predictor's, what drift adds, and the noise's at weight one."""
    return [*map(np.concatenate, zip(*_variances_in_pieces(model, block), strict=True))]


def _variances_in_pieces(model: Model, block: Block) -> Iterator[tuple[np.ndarray, ...]]:
    uncertainty, task = uncertainty_for_intervals(model), model.task_group
    for piece, codes in model.expanded(block):
        X = select_columns(piece.X, slice(len(model.encoder.names))) if model.basis else piece.X
        each_task = [codes]
        if model.columns_are_tasks:
            each_task = [{task: np.full(len(piece), t)} for t in range(len(model.tasks))]
        ahead = (d.forecast_variance(codes[d.group], piece.columns[TIME]) for d in model.drifts)
        yield (
            np.hstack([_predictor_variance(model, uncertainty, X, own) for own in each_task]),
            sum(ahead, _bend_variance(model, piece)),
            np.hstack([_noise(model, uncertainty, own) for own in each_task]),
        )


def _bend_variance(model: Model, piece: Block) -> np.ndarray:
    """Beyond its knots a shared curve is held, though it might go on as steeply as anywhere."""
    variance = np.zeros((len(piece), 1))
    for curve in curves(model, logarithms=False):
        x, knots = piece.X[:, curve.feature], curve.knots
        values = curve.values(model.tables[""], np.zeros(1, np.intp))[0, 0]
        steepness = np.sum(np.diff(values) ** 2 / np.diff(knots)) / np.ptp(knots)
        variance[:, 0] += steepness * (x - x.clip(knots[0], knots[-1])) ** 2
    return variance


def _noise(model: Model, uncertainty: Uncertainty | None, codes: Codes) -> np.ndarray:
    task = codes[model.task_group]
    if (noise := model.noise) is None:
        assert uncertainty is not None
        return uncertainty.noise[task % len(uncertainty.noise)]
    if noise.multiples is None:
        return np.tile(noise.dispersion, (len(task), 1))
    return np.outer(noise.multiples[codes.get(noise.group, task)], noise.dispersion)


def _predictor_variance(
    model: Model, uncertainty: Uncertainty | None, X: Any, codes: Codes
) -> np.ndarray:
    """That of a task's linear function is exact. Other terms add what they do to a typical row."""
    task, tables = model.task_group, {each.group: each for each in model.effects if each.group}
    levels = {name: _level_variances(model, table) for name, table in tables.items()}
    typical = {name: own.take(codes[name], axis=0) for name, own in levels.items()}
    if uncertainty is None:
        if model.noise and model.noise.multiples is not None:
            own = codes[model.noise.group][:, None]
            typical[model.noise.group] *= np.where(own < 0, 1, model.noise.multiples[own])
        return sum(typical.values(), np.zeros(1))
    variance = uncertainty.predictor_variance(X, codes[task])
    if not tables:
        return variance
    chain = [task, *(table.group for table, _ in parents(tables, task))]
    if len(chain) > 1 and (new := codes[task] < 0).any():
        # A new task's variance takes every level above it to be new as well, which they may not be.
        priors = np.array([_prior_variance(model, name, dense(X[new])) for name in chain]) + 1e-300
        left = [typical[name][new, 0] / max(levels[name][-1, 0], 1e-300) for name in chain]
        variance[new, 0] *= np.average(left, axis=0, weights=priors)
    for name in chain:
        typical[name] *= np.where(codes[name][:, None] < 0, *_curve_shares(model, name))
    return sum(typical.values(), variance)


def _level_variances(model: Model, table: Effects) -> np.ndarray:
    """Under a log link, the table's own for a new level only serves to give it its mean."""
    if not model.bounds:
        return table.variance
    terms = (term for term in model.terms if term.group == table.group and term.columns)
    return np.append(table.variance[:-1], sum(term.effect_sd[0] ** 2 for term in terms))[:, None]


def _prior_variance(model: Model, group: str, X: np.ndarray) -> np.ndarray:
    """That of a new level's linear function, at some encoded rows."""
    assert model.centre is not None
    variance, features = np.zeros(len(X)), X.shape[1]
    for term in (term for term in model.terms if term.group == group):
        if len(model.centre) in term.columns:
            variance += term.effect_sd[0] ** 2
        elif term.columns and max(term.columns) < features:
            gaps = X[:, term.columns] - model.centre[term.columns]
            variance += term.sd[0] ** 2 * np.square(gaps).sum(axis=1)
    return variance


def _curve_shares(model: Model, group: str) -> tuple[float, float]:
    """The part of a level's variance that is its curves': for a new level, and a known one."""
    assert model.centre is not None
    terms = [term for term in model.terms if term.group == group]
    curves = range(len(model.encoder.names), len(model.centre))
    is_curve = np.array([bool(term.columns) and term.columns[0] in curves for term in terms], bool)
    sizes = np.nan_to_num([[term.effect_sd[0] ** 2, term.edf[0]] for term in terms]).reshape(-1, 2)
    new, known = sizes[is_curve].sum(axis=0) / np.maximum(sizes.sum(axis=0), 1e-300)
    return new, known

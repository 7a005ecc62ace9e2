"""Turn terms of drift into what the solver takes, and its estimates into a model's tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_dask.model.drift import Drift
from mtl_dask.solvers.mixed.crossed import Estimate
from mtl_dask.solvers.mixed.design import Design
from mtl_dask.solvers.mixed.learner import Learner
from mtl_dask.solvers.mixed.terms import DRIFTS, FILTERED, SHARED, Term, Terms
from mtl_dask.solvers.mixed.time_columns import (
    GROUP_PERIODS,
    SHARED_PERIODS,
    TimeColumns,
    with_time_columns,
)


def with_drift(terms: Terms, design: Design, may_filter: bool) -> tuple[Terms, Design]:
    """The innermost levels of nested groupings are filtered. Any other drift becomes columns."""
    groups = {term.group for term in terms.terms if term.drift}
    if not groups or terms.periods is None:
        return terms, design
    design = replace(design.held(), is_reread=True)
    if may_filter and len(design.chains) == 1:
        groups.discard(design.chains[0][0])
    by_size: dict[int, TimeColumns] = {}
    width, by_group = terms.n_features, {}
    for group in sorted(groups):
        most = GROUP_PERIODS if group else SHARED_PERIODS
        # If only a few were merged, the weekday, say, would be fitted to their contrasts.
        periods = terms.periods.merged(most) if len(terms.periods) > 1.5 * most else terms.periods
        if len(periods) not in by_size:
            by_size[len(periods)] = TimeColumns.of(periods, width)
            width += len(periods) - 1
        by_group[group] = by_size[len(periods)]
    if not by_group:
        return terms, design

    def placed(term: Term) -> Term:
        if term.drift and term.group in by_group:
            return replace(term, columns=tuple(by_group[term.group].columns))
        return replace(term, columns=(width,)) if term.columns == (terms.n_features,) else term

    schema, added = design.rows.schema, range(terms.n_features, width)
    schema = replace(schema, numeric=(*schema.numeric, *(f"time {j}" for j in added)))
    rows = design.rows.flat_map(partial(with_time_columns, [*by_size.values()]), schema)
    design = replace(design, source=rows)
    own = tuple(map(placed, terms.terms))
    terms = replace(terms, n_features=width, terms=own, time_columns=by_group)
    return terms, design.materialised()


def given_terms(terms: Terms) -> tuple[Term, ...]:
    """As they were before any time columns."""
    return tuple(
        replace(
            term, columns=() if term.drift else tuple(min(j, terms.n_given) for j in term.columns)
        )
        for term in terms.terms
    )


def drift_tables(learner: Learner, estimate: Estimate) -> Iterator[tuple[Drift, np.ndarray]]:
    """For each term, with its sorted levels' latest values, which belong in their intercepts."""
    for term in (term for term in learner.terms.terms if term.drift):
        variances, is_transient = learner.variances.of_drift(term.group), term.drift == "transient"
        weight, spread, order = _levels(learner, term.group)
        if term.group_or_filter == FILTERED and learner.system.series:
            periods, series = learner.system.series.periods, estimate.deviations[FILTERED]
            # The intercept is the latest level, so its uncertainty is that level's already.
            latest_variance = np.zeros(len(weight))
        else:
            columns = learner.terms.time_columns[term.group]
            slopes = _time_slopes(learner, estimate, term)
            periods, series = columns.periods, columns.series(slopes, *variances)
            latest_variance = columns.latest_variance(weight, *variances)
        # With a row of zeros for a new level, and a column of them for later times.
        values = np.pad(series[:, DRIFTS.index(term.drift)], ((0, 1), (0, 1)))[order, :, None]
        scale = np.outer(spread[order], learner.dispersion)
        if is_transient:
            latest, known, step = 0 * scale, scale * variances[1], 0 * scale
        else:
            latest, step = values[:, -2].copy(), scale * variances[0]
            known = scale * latest_variance[order, None]
        values[:, :-1] -= latest[:, None]
        starts = periods.bounds[1:]
        yield (
            Drift(term.group, term.name, is_transient, periods, starts, values, known, step),
            latest,
        )


def _levels(learner: Learner, group: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's weight and multiple of the noise, and their sorted order. A new one is last."""
    system, priors = learner.system, learner.priors
    if group == SHARED:
        return system.main.total.weight, np.ones(1), np.zeros(1, np.intp)
    grouping, _ = system.groupings[group]
    weight, spread = grouping.weight, np.ones(len(grouping.weight))
    if grouping is system.main.groupings[0]:
        if learner.precision is not None:
            spread = 1 / learner.precision
            weight = weight * spread if priors.precision is None else weight
        spread = spread if learner.noise is None else learner.noise
    return np.append(weight, 0), np.append(spread, 1), np.append(np.argsort(grouping.labels), -1)


def _time_slopes(learner: Learner, estimate: Estimate, term: Term) -> np.ndarray:
    """(levels, time columns)."""
    if term.group == SHARED:
        return estimate.shared[list(term.columns)].T
    _, hierarchy = learner.system.groupings[term.group]
    places = np.argsort(hierarchy.columns)[list(term.columns)] - hierarchy.n_shared_only
    return estimate.deviations[term.group][:, places, 0]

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
    system = learner.system
    for term in (term for term in learner.terms.terms if term.drift):
        variances = learner.variances.of_drift(term.group)
        weight, spread, order = system.main.total.weight, np.ones(1), np.zeros(1, np.intp)
        if term.group:
            grouping, _ = system.groupings[term.group]
            weight, spread = grouping.weight, np.ones(len(grouping.weight))
            order = np.argsort(grouping.labels)
            if grouping is system.main.groupings[0]:
                weight = weight * (1 if (p := learner.priors.precision) is None else p)
                spread = spread if learner.priors.spread is None else learner.priors.spread
        if term.group_or_filter == FILTERED and system.series:
            periods, series = system.series.periods, estimate.deviations[FILTERED]
            latest = np.zeros(len(order) + 1)
        else:
            columns = learner.terms.time_columns[term.group]
            periods = columns.periods
            series = columns.series(_time_slopes(learner, estimate, term), *variances)
            latest = columns.latest_variance(np.append(1 / (weight * spread), np.inf), *variances)
        # A grouping has one more row, for a new level.
        rows = slice(len(order) + bool(term.group))
        values = np.pad(series[order, DRIFTS.index(term.drift)], ((0, 1), (0, 1)))[rows, :, None]
        scale = (np.append(spread[order], 1.0) * learner.dispersion)[rows, None]
        last = values[:, -2] * (term.drift == "walk")
        values[:, :-1] -= last[:, None]
        if term.drift == "walk":
            known, step = scale * latest[np.append(order, -1)][rows, None], scale * variances[0]
        else:
            known, step = scale * variances[1], 0 * scale
        names = term.group, term.name, term.drift == "transient"
        yield Drift(*names, periods, periods.bounds[1:], values, known, step), last


def _time_slopes(learner: Learner, estimate: Estimate, term: Term) -> np.ndarray:
    """(levels, time columns)."""
    if term.group == SHARED:
        return estimate.shared[list(term.columns)].T
    _, hierarchy = learner.system.groupings[term.group]
    places = np.argsort(hierarchy.columns)[list(term.columns)] - hierarchy.n_shared_only
    return estimate.deviations[term.group][:, places, 0]

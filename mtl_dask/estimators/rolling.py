"""Fit an estimator at one origin after another, with what it can take over from the last."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.matrices import dense
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source, chained
from mtl_dask.estimators.mixed import MixedEstimator
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.planning import PlanningEstimator, plan_fit
from mtl_dask.estimators.tuning import tune
from mtl_dask.estimators.warm_start import NEW_SHARE, chooses_terms, has_same_features
from mtl_dask.features import Encoder, Summary
from mtl_dask.features.basis import Basis
from mtl_dask.features.fitting import encoded, fit_encoder
from mtl_dask.metrics.forecast_errors import ErrorSums, share_in_common
from mtl_dask.model import Model
from mtl_dask.moments.merging import merge_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.ageing import reweighted_statistics
from mtl_dask.selection.history import RollingWindows, RunningTotal
from mtl_dask.selection.settings import SearchSettings
from mtl_dask.solvers.mixed.terms import SHARED

#: Terms are chosen anew once this share of the new rows lie beyond the knots of their curves.
BEYOND_SHARE = 0.02
#: Or once the rows of a date, task or level have this share of their squared error in common.
DRIFT_SHARE = 0.03


class RollingFit:
    def __init__(
        self, estimator: Any, history: RollingWindows, time: str, search: SearchSettings | None
    ) -> None:
        self._estimator, self._history, self._time, self._search = estimator, history, time, search
        self._model: Model | None = None
        #: The last origin, and the one at which the feature steps and the terms were settled.
        self._origin = self._settled = -np.inf
        self._moments: tuple[OnePass, RunningTotal[Statistics]] | None = None

    def at(self, origin: float, summary: Summary | None, errors: ErrorSums | None) -> Model:
        """Given that of the origin's rows, unless they are an array; and the last fit's errors."""
        estimator, rows, earlier = self._estimator, self._history.at(origin), self._model
        lacks_drift = earlier and errors and _lacks_drift(earlier, errors)
        if earlier and not lacks_drift and self._keeps_terms(earlier, origin, summary):
            encoder = earlier.encoder
        else:
            encoder = fit_encoder(rows, estimator.feature_settings(), summary)
            self._settled = origin
            if isinstance(estimator, MixedEstimator):
                # Its terms belong to the last encoder.
                earlier = None
        if self._search:
            self._model = tune(estimator, rows, self._search, None, encoder)[0].model_
        else:
            plan = plan_fit(estimator, rows, encoder, earlier)
            moments = self._running(plan.one_pass).at(origin) if plan.one_pass else None
            self._model = plan.solve(moments)
        self._origin = origin
        return self._model

    def _keeps_terms(self, earlier: Model, origin: float, summary: Summary | None) -> bool:
        """Whether a fresh fit would have much the same feature steps and terms."""
        if self._search or not isinstance(self._estimator, PlanningEstimator):
            return False
        timeline, old = self._history.timeline, earlier.encoder
        rows = timeline.rows_between(self._history.starts[origin], origin)
        if timeline.rows_between(self._settled, origin) > NEW_SHARE * rows:
            return False
        if summary:
            new = Encoder.from_summary(summary, self._estimator.feature_settings())
            if not has_same_features(replace(old, map=None), new):
                return False
        trends = {self._time, *(f"{name} (days)" for name in old.schema.dates)}
        if chooses_terms(earlier) and not trends.isdisjoint(old.names):
            # Each new stretch may bend the trend, whether or not it has a curve so far.
            return False
        new_rows = encoded(timeline.between(self._origin, origin), old)
        return earlier.basis is None or _share_beyond(earlier.basis, new_rows) <= BEYOND_SHARE

    def _running(self, one_pass: OnePass) -> RunningTotal[Statistics]:
        if self._moments is None or self._moments[0] != one_pass:
            merge: Callable[..., Statistics] = partial(
                merge_statistics, may_shard=one_pass.may_shard
            )
            total = RunningTotal(self._history, one_pass.statistics, merge, reweighted_statistics)
            self._moments = one_pass, total
        return self._moments[1]


def _lacks_drift(model: Model, errors: ErrorSums) -> bool:
    """Whether levels that it holds fixed, and could let drift, have moved since it was fitted."""
    if model.encoder.time is None or model.parameters["drift"] != "auto":
        return False
    levels = {SHARED: errors.by_time, model.task_group: errors.by_task, **errors.by_group}
    walks = {drift.group for drift in model.drifts if drift.step_variance.any()}
    is_class = model.classes is not None
    shares = (share_in_common(levels[name], is_class) for name in levels.keys() - walks)
    # Beyond two classes there is no telling.
    return not all(share <= DRIFT_SHARE for share in shares)


def _share_beyond(basis: Basis, rows: Source) -> float:
    counts = scan(rows, partial(_count_beyond, basis), chained)
    return sum(counts) / (rows.n_rows or 1)


def _count_beyond(basis: Basis, blocks: Iterator[Block]) -> list[int]:
    """In each block, the encoded rows at which a curve is flat, or a lattice has no level."""
    counts, splines = [], [(margin.columns[0], margin.knots) for margin in basis.splines]
    for X in (dense(block.X) for block in blocks):
        beyond = [(X[:, j] < knots[0]) | (X[:, j] > knots[-1]) for j, knots in splines]
        beyond += [lattice.labels(X) < 0 for lattice in basis.lattices]
        counts.append(int(np.any(beyond, axis=0).sum()))
    return counts

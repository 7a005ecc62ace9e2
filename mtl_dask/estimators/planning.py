"""A fit in two steps, so that its caller may bring statistics that are cached or held out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.base import clone

from mtl_dask.engine.source import Source
from mtl_dask.estimators.base import MultiTaskEstimator
from mtl_dask.estimators.passes import OnePass
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.moments.statistics import Statistics


class Plan(NamedTuple):
    """How an estimator will fit some rows."""

    #: None where no statistics can stand for the rows.
    one_pass: OnePass | None
    #: Given the rows' statistics under `one_pass`, or None to make its own passes.
    solve: Callable[[Statistics | None], Model]


class PlanningEstimator(MultiTaskEstimator):
    def plan(self, source: Source, encoder: Encoder, earlier: Model | None = None) -> Plan:
        """An `earlier` fit of like rows gives a start; and any terms, if this is its encoder."""
        raise NotImplementedError

    def fit_model(self, source: Source, encoder: Encoder) -> Model:
        return self.plan(source, encoder).solve(None)


def plan_fit(estimator: Any, source: Source, encoder: Encoder, earlier: Model | None) -> Plan:
    """For any estimator, which stays as it is. Those that make no plans read the rows."""
    estimator = clone(estimator)
    if isinstance(estimator, PlanningEstimator):
        return estimator.plan(source, encoder, earlier)
    if earlier and "warm_start" in estimator.get_params():
        estimator.warm_start, estimator.model_ = True, earlier
    return Plan(None, lambda _: estimator.fit_model(source, encoder))

"""The models that are fitted without the held-out rows: a run's own, and its baselines."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from sklearn.base import clone, is_classifier

from mtl_dask.errors import DataError, LimitError
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.planning import PlanningEstimator, plan_fit
from mtl_dask.estimators.proximal import MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.model.details import penalties
from mtl_dask.pipeline.training.carried_terms import could_flatter
from mtl_dask.pipeline.training.splits import TrainingRows
from mtl_dask.pipeline.training.task_means import task_means

log = logging.getLogger(__name__)

OURS, TASK_MEAN = "multi-task", "task-mean"
_BASELINES = {"pooled": "full", "separate": "none"}
#: The parameters that baselines share with the model.
_COMMON = ("task_column", "nu", "standardize", "class_weight", "features")


@dataclass(frozen=True)
class Trials:
    """All the rows have been fitted by now, so a failure can only come from the split."""

    estimator: Any
    encoder: Encoder
    #: The fit of all rows, and the pass that it was solved from.
    model: Model
    one_pass: OnePass | None

    def for_scores(self, rows: TrainingRows, given: Any, is_forecast: bool) -> dict[str, Model]:
        """`given` is the estimator as it was before any search."""
        if (ours := self.ours(rows, not could_flatter(self.model, is_forecast))) is None:
            return {}
        trials, one_pass = {OURS: ours}, self.one_pass
        try:
            for name, estimator in self._baselines(given).items():
                plan = estimator.plan(rows.source, replace(self.encoder, groups=()), self.model)
                if plan.one_pass and not (one_pass and one_pass.serves(plan.one_pass)):
                    one_pass = plan.one_pass
                statistics = rows.statistics(one_pass) if one_pass and plan.one_pass else None
                trials[name] = plan.solve(statistics).for_workers()
        except LimitError as error:
            # A slope for each task and feature may be far more than the model itself has.
            log.warning("the pooled and separate baselines are left out: %s", error)
            one_pass = self.one_pass
        statistics = rows.statistics(one_pass) if one_pass else None
        return trials | {TASK_MEAN: task_means(rows.source, statistics, ours)}

    def ours(self, rows: TrainingRows, keeps_terms: bool = True) -> Model | None:
        # All the rows of a small task may be held out, which makes it a new one.
        estimator = clone(self.estimator).set_params(unknown_task="shared")
        if not isinstance(estimator, PlanningEstimator):
            estimator.set_params(**_chosen_penalties(self.model))
        try:
            earlier = self.model if keeps_terms else None
            plan = plan_fit(estimator, rows.source, self.encoder, earlier)
            one_pass = plan.one_pass if keeps_terms and plan.one_pass == self.one_pass else None
            return plan.solve(rows.statistics(one_pass) if one_pass else None)
        except DataError as error:
            log.warning("there are too few rows for held-out scores: %s", error)
            return None

    def _baselines(self, given: Any) -> dict[str, Any]:
        """They are least-squares fits, which are no match for a log link or a sparse model."""
        has_log_link = self.model.family is not None and self.model.family.link == "log"
        if has_log_link or not self.encoder.names or not isinstance(given, PlanningEstimator):
            return {}
        kind = MultiTaskPSVC if is_classifier(given) else MultiTaskPSVR
        common = {name: value for name, value in given.get_params().items() if name in _COMMON}
        return {name: kind(**common, pooling=pooling) for name, pooling in _BASELINES.items()}


def _chosen_penalties(model: Model) -> dict[str, Any]:
    """A trial that takes them needs no passes to choose its own."""
    automatic = [name for name, value in model.parameters.items() if value == "auto"]
    return {
        name: size for name, size in penalties(model.details).items() if size and name in automatic
    }

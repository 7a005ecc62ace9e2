"""Fit the model on all rows, and the models that are scored on held-out ones."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sklearn.base import clone, is_classifier

from mtl_dask.data.source import Source
from mtl_dask.errors import DataError, LimitError
from mtl_dask.estimators.proximal import MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.features import Encoder
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.pipeline.holdout import Halves, Holdout

log = logging.getLogger(__name__)

OURS = "multi-task"
_BASELINES = {"pooled": "full", "separate": "none"}
#: The parameters that baselines share with the model.
_COMMON = ("task_column", "nu", "intercept", "standardize", "class_weight", "features")


@dataclass(frozen=True)
class Trained:
    model: Model
    #: Fitted without the held-out rows: the same model as OURS, and any baselines.
    trials: dict[str, Model] = field(default_factory=dict)


def train(
    estimator: Any,
    source: Source,
    encoder: Encoder,
    holdout: Holdout,
    halves: Callable[[], Halves],
) -> Trained:
    """`halves` gives the rows' moments, to an estimator that needs nothing else."""
    if hasattr(estimator, "solve"):
        try:
            moments = halves()
        except LimitError:
            log.info("The moments of two sets of rows would not fit in memory: fitting twice")
        else:
            model = estimator.solve(Moments.merge(moments), encoder)
            return _finished(model, _trials(lambda: _from_moments(estimator, moments, encoder)))
    model = clone(estimator)._fit(source, encoder)
    rest = holdout.rest(source)
    return _finished(model, _trials(lambda: {OURS: _tolerant(estimator)._fit(rest, encoder)}))


def _from_moments(estimator: Any, halves: Halves, encoder: Encoder) -> dict[str, Model]:
    if not len(halves.held.cells):
        raise DataError("no row is held out")
    kind = MultiTaskPSVC if is_classifier(estimator) else MultiTaskPSVR
    common = {name: value for name, value in estimator.get_params().items() if name in _COMMON}
    baselines = {name: kind(**common, pooling=pooling) for name, pooling in _BASELINES.items()}
    estimators = {OURS: _tolerant(estimator), **baselines}
    return {name: each.solve(halves.rest, encoder) for name, each in estimators.items()}


def _tolerant(estimator: Any) -> Any:
    """All the rows of a small task may be held out."""
    return clone(estimator).set_params(unknown_task="shared")


def _trials(fit: Callable[[], dict[str, Model]]) -> dict[str, Model]:
    """The whole data has been fitted by now, so a failure can only come from the split."""
    try:
        return fit()
    except DataError as error:
        log.warning("there are too few rows for held-out scores: %s", error)
        return {}


def _finished(model: Model, trials: dict[str, Model]) -> Trained:
    count = len(model.schema.features) + (model.parameters["task_column"] is not None)
    model.details.update(n_features_in=count, feature_names_in=None)
    return Trained(model, trials)

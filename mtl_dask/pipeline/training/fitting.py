"""Fit the model on all rows, and the trial models that are scored on held-out ones."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sklearn.base import clone, is_classifier

from mtl_dask.engine.few_rows import row_limit
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, LimitError
from mtl_dask.estimators.proximal import MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.estimators.tuning import tune
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.io.files import open_files
from mtl_dask.metrics.scores import Scores
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.record import Record
from mtl_dask.pipeline.training.holdout import Halves, Holdout, scan_halves
from mtl_dask.pipeline.training.incremental import Totals
from mtl_dask.selection.search import SearchResult

log = logging.getLogger(__name__)

OURS = "multi-task"
_BASELINES = {"pooled": "full", "separate": "none"}
#: The parameters that baselines share with the model.
_COMMON = ("task_column", "nu", "standardize", "class_weight", "features")


@dataclass(frozen=True)
class Trained:
    model: Model
    holdout: Holdout
    #: Fitted without the held-out rows: the same model as OURS, and any baselines.
    trials: dict[str, Model] = field(default_factory=dict)
    search: SearchResult | None = None
    #: Of all rows, where the model was solved from them.
    moments: Moments | None = None

    def describe_in(self, record: Record, scores: Mapping[str, Scores]) -> None:
        record.tasks = len(self.model.tasks)
        record.search = self.search.summary() if self.search else None
        for name, each in scores.items():
            record.scores[name], record.held_out_rows = each.overall, each.rows


def train(
    pipeline: Pipeline, source: Source, totals: Totals | None = None, start: Model | None = None
) -> Trained:
    """`totals` has the rows' summary and moments cached. An iterative fit sets out from `start`."""
    estimator = given = inputs.estimator_for(pipeline, source)
    holdout = Holdout(pipeline.holdout, source.schema, pipeline.data.time)
    if not (holdout.share or totals or pipeline.search):
        return Trained(estimator.fit(source).model_, holdout)
    encoder = fit_encoder(source, pipeline.features, totals.survey.summary if totals else None)
    result = None
    if pipeline.search:
        estimator, result = _search(pipeline, estimator, source, encoder)
    rows = totals.survey.days.total() if totals else source.n_rows
    wide = rows is not None and rows < row_limit(len(encoder.names), len(source.schema.target))
    halves = None if wide else _halves(estimator, source, encoder, holdout, totals)
    moments = Moments.merge(halves) if halves and not result else None
    if result:
        model = estimator.model_
    elif moments:
        model = estimator.solve(moments, encoder)
    else:
        model = _from_rows(estimator, source, encoder, start)

    def fit_trial(each: Any) -> Model:
        if halves:
            return each.solve(halves.rest, encoder)
        return _from_rows(each, holdout.rest(source), encoder, model)

    # All the rows of a small task may be held out, which makes it a new one.
    contenders = {OURS: clone(estimator).set_params(unknown_task="shared")}
    if halves or (wide and hasattr(estimator, "solve")):
        contenders |= _baselines(given)
    else:
        contenders[OURS].set_params(**_chosen(model))
    trials = _trials(contenders, fit_trial) if holdout.share else {}
    return Trained(model, holdout, trials, result, moments)


def _search(
    pipeline: Pipeline, estimator: Any, source: Source, encoder: Encoder
) -> tuple[Any, SearchResult]:
    settings, validation = pipeline.search, None
    assert settings is not None
    if settings.validation:
        validation = open_files([settings.validation], source.schema, inputs.read_options(pipeline))
    best, result = tune(estimator, source, settings, validation, encoder)
    log.info("The search chose %s", ", ".join(f"{k}={v:g}" for k, v in result.best_params.items()))
    if result.edge:
        log.warning("%s", result.edge)
    return best, result


def _halves(
    estimator: Any, source: Source, encoder: Encoder, holdout: Holdout, totals: Totals | None
) -> Halves | None:
    """None for an estimator that needs the rows themselves."""
    if not hasattr(estimator, "solve"):
        return None
    try:
        if totals:
            return totals.halves(estimator, encoder, holdout)
        return scan_halves(estimator, source, encoder, holdout)
    except LimitError:
        # The estimator's own fit has other forms for such data, and refuses what none can take.
        log.info("The moments of all tasks do not fit in one process: fitting from the rows")
        return None


def _from_rows(estimator: Any, source: Source, encoder: Encoder, start: Model | None) -> Model:
    estimator, parameters = clone(estimator), estimator.get_params()
    if start and start.estimator == type(estimator).__name__ and "warm_start" in parameters:
        estimator.warm_start, estimator.model_ = True, start
    model: Model = estimator.fit_model(source, encoder)
    return model


def _chosen(model: Model) -> dict[str, Any]:
    """The penalties that a model chose. A trial that takes them needs no passes to choose."""
    automatic = [name for name, value in model.parameters.items() if value == "auto"]
    return {name: model.details[name] for name in automatic if model.details.get(name)}


def _baselines(estimator: Any) -> dict[str, Any]:
    kind = MultiTaskPSVC if is_classifier(estimator) else MultiTaskPSVR
    common = {name: value for name, value in estimator.get_params().items() if name in _COMMON}
    return {name: kind(**common, pooling=pooling) for name, pooling in _BASELINES.items()}


def _trials(estimators: dict[str, Any], fit: Callable[[Any], Model]) -> dict[str, Model]:
    """The whole data has been fitted by now, so a failure can only come from the split."""
    try:
        return {name: fit(estimator).for_workers() for name, estimator in estimators.items()}
    except DataError as error:
        log.warning("there are too few rows for held-out scores: %s", error)
        return {}

"""Fit the model on all rows, and the trial models that are scored on held-out ones."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from sklearn.base import clone, is_classifier

from mtl_dask.core.block import Block, Column
from mtl_dask.engine.few_rows import row_limit
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, LimitError, NoRowsError
from mtl_dask.estimators.proximal import MultiTaskPSVC, MultiTaskPSVR
from mtl_dask.estimators.tuning import tune
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.io.files import open_files
from mtl_dask.metrics.scores import Scores, evaluate
from mtl_dask.model import Model
from mtl_dask.model.details import penalties
from mtl_dask.moments import Moments
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.record import Record
from mtl_dask.pipeline.training.holdout import (
    Halves,
    Holdout,
    LatestPeriod,
    RandomRows,
    scan_halves,
)
from mtl_dask.pipeline.training.incremental import Totals
from mtl_dask.pipeline.training.task_means import target_moments, task_means
from mtl_dask.selection.periods import latest_period
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.selection.search import SearchResult

log = logging.getLogger(__name__)

OURS, TASK_MEAN = "multi-task", "task-mean"
_BASELINES = {"pooled": "full", "separate": "none"}
#: The parameters that baselines share with the model.
_COMMON = ("task_column", "nu", "standardize", "class_weight", "features")


@dataclass(frozen=True)
class Trained:
    model: Model
    #: The rows that the trials are scored on, and which they are unless they are random.
    held: Source
    period: str = ""
    #: Fitted without those rows: the same model as OURS, and the baselines.
    trials: dict[str, Model] = field(default_factory=dict)
    #: For the gate: the same model without the random rows, which are the same every night.
    gate_trial: Model | None = None
    search: SearchResult | None = None
    #: Of all rows, where the model was solved from them.
    moments: Moments | None = None

    def scores(self) -> dict[str, Scores]:
        try:
            return evaluate(self.held, self.trials) if self.trials else {}
        except NoRowsError:
            return {}

    def describe_in(self, record: Record, scores: Mapping[str, Scores]) -> None:
        record.tasks = len(self.model.tasks)
        record.search = self.search.summary() if self.search else None
        record.held_out_period = self.period if scores else ""
        for name, each in scores.items():
            record.scores[name], record.held_out_rows = each.overall, each.rows


class _Split(NamedTuple):
    rest: Source
    held: Source
    #: Of the rest, for an estimator that is solved from them.
    moments: Moments | None


def train(
    pipeline: Pipeline, source: Source, totals: Totals | None = None, start: Model | None = None
) -> Trained:
    """`totals` has the rows' summary and moments cached. An iterative fit sets out from `start`."""
    estimator = given = inputs.estimator_for(pipeline, source)
    if not (pipeline.holdout or totals or pipeline.search):
        return Trained(estimator.fit(source).model_, source)
    source = with_row_ids(source)
    encoder = fit_encoder(source, pipeline.features, totals.survey.summary if totals else None)
    result = None
    if pipeline.search:
        estimator, result = _search(pipeline, estimator, source, encoder)
    rows = totals.survey.days.total() if totals else source.n_rows
    wide = rows is not None and rows < row_limit(len(encoder.names), len(source.schema.target))
    period = _latest_period(pipeline, source, totals)
    holdout = period if period and not totals else RandomRows(pipeline.holdout)
    halves, earlier = (None, None) if wide else _halves(estimator, source, encoder, holdout, totals)
    moments = Moments.merge(halves) if halves and not result else None
    if result:
        model = estimator.model_
    elif moments:
        model = estimator.solve(moments, encoder)
    else:
        model = _from_rows(estimator, source, encoder, start)
    if not pipeline.holdout:
        return Trained(model, source, search=result, moments=moments)

    # All the rows of a small task may be held out, which makes it a new one.
    ours, baselines = clone(estimator).set_params(unknown_task="shared"), {}
    if halves or (wide and hasattr(estimator, "solve")):
        baselines = _baselines(given)
    else:
        ours.set_params(**_chosen(model))
    split = _Split(holdout.rest(source), holdout.held(source), halves.rest if halves else None)
    scored = split
    if totals and totals.period:
        scored = _Split(*totals.period_sources(), earlier)
    elif totals and period:
        earlier = estimator.scan(period.rest(source), encoder) if halves else None
        scored = _Split(period.rest(source), period.held(source), earlier)
    trials = _trials({OURS: ours} | baselines, scored, encoder, model)
    gate_trial = trials if scored is split else _trials({OURS: ours}, split, encoder, model)
    if trials:
        targets = scored.moments or target_moments(scored.rest, model)
        trials[TASK_MEAN] = task_means(targets, trials[OURS])
    which = period.describe() if period else ""
    return Trained(model, scored.held, which, trials, gate_trial.get(OURS), result, moments)


def _latest_period(
    pipeline: Pipeline, source: Source, totals: Totals | None
) -> LatestPeriod | None:
    """None for rows that have no times, or all the same one."""
    if totals and totals.is_dated:
        return totals.period
    time = pipeline.data.time
    if time is None and not totals and source.schema.dates:
        # Random rows would reward a date feature for learning days that never come again.
        time = source.schema.dates[0]
    if time is None or not pipeline.holdout:
        return None
    ends = latest_period(source, partial(_column, time), pipeline.holdout)
    return ends and LatestPeriod(time, *ends)


def _column(name: str, block: Block) -> Column:
    return block.columns[name]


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
) -> tuple[Halves | None, Moments | None]:
    """And the moments before the period of `totals`. None for an estimator that needs the rows."""
    if not hasattr(estimator, "solve"):
        return None, None
    try:
        if totals:
            return totals.halves(estimator, encoder, holdout)
        return scan_halves(estimator, source, encoder, holdout), None
    except LimitError:
        # The estimator's own fit has other forms for such data, and refuses what none can take.
        log.info("The moments of all tasks do not fit in one process: fitting from the rows")
        return None, None


def _from_rows(estimator: Any, source: Source, encoder: Encoder, start: Model | None) -> Model:
    estimator, parameters = clone(estimator), estimator.get_params()
    if start and start.estimator == type(estimator).__name__ and "warm_start" in parameters:
        estimator.warm_start, estimator.model_ = True, start
    model: Model = estimator.fit_model(source, encoder)
    return model


def _chosen(model: Model) -> dict[str, Any]:
    """The penalties that a model chose. A trial that takes them needs no passes to choose."""
    automatic = [name for name, value in model.parameters.items() if value == "auto"]
    return {
        name: size for name, size in penalties(model.details).items() if size and name in automatic
    }


def _baselines(estimator: Any) -> dict[str, Any]:
    kind = MultiTaskPSVC if is_classifier(estimator) else MultiTaskPSVR
    common = {name: value for name, value in estimator.get_params().items() if name in _COMMON}
    return {name: kind(**common, pooling=pooling) for name, pooling in _BASELINES.items()}


def _trials(
    estimators: dict[str, Any], split: _Split, encoder: Encoder, start: Model
) -> dict[str, Model]:
    """The whole data has been fitted by now, so a failure can only come from the split."""

    def fit(estimator: Any) -> Any:
        if split.moments:
            return estimator.solve(split.moments, encoder)
        return _from_rows(estimator, split.rest, encoder, start)

    try:
        return {name: fit(estimator).for_workers() for name, estimator in estimators.items()}
    except DataError as error:
        log.warning("there are too few rows for held-out scores: %s", error)
        return {}

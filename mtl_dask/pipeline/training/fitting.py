"""Fit the model on all rows, and the trial models that are scored on held-out ones."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mtl_dask.engine.source import Source
from mtl_dask.errors import NoRowsError
from mtl_dask.estimators.mixed import MixedEstimator
from mtl_dask.estimators.planning import plan_fit
from mtl_dask.estimators.tuning import tune
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.io.files import open_files
from mtl_dask.metrics.scores import Scores, evaluate
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.moments.statistics import Statistics
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.registry.record import Record
from mtl_dask.pipeline.training.carried_terms import can_carry
from mtl_dask.pipeline.training.holdout import LatestPeriod
from mtl_dask.pipeline.training.incremental import Totals
from mtl_dask.pipeline.training.splits import Splits
from mtl_dask.pipeline.training.trials import OURS, Trials
from mtl_dask.selection.row_ids import with_row_ids
from mtl_dask.selection.search import SearchResult

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: Model
    #: The rows that the trials are scored on.
    held: Source
    search: SearchResult | None = None
    #: Of all rows, where the model was solved from them in this process.
    moments: Moments | None = None
    #: Whether its terms are the champion's.
    carries_terms: bool = False
    #: Which the held-out rows are, unless they are random.
    period: str = ""
    #: Fitted without those rows: the same model as OURS, and the baselines.
    trials: dict[str, Model] = field(default_factory=dict)
    #: For the gate: the same model without the random rows, which are the same every night.
    gate_trial: Model | None = None
    #: The held-out period, and the statistics of all rows if the model was solved from them.
    latest: LatestPeriod | None = None
    statistics: Statistics | None = None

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


def train(
    pipeline: Pipeline,
    source: Source,
    totals: Totals | None = None,
    champion: Model | None = None,
    may_carry_terms: bool = False,
) -> Trained:
    """`totals` has the rows' summary and moments cached. The fit sets out from any `champion`."""
    estimator = given = inputs.estimator_for(pipeline, source)
    if not (pipeline.holdout or totals or pipeline.search):
        return Trained(estimator.fit(source).model_, source)
    source, summary = with_row_ids(source), totals.survey.summary if totals else None
    encoder = fit_encoder(source, estimator.feature_settings(), summary)
    earlier = champion if champion and champion.estimator == type(estimator).__name__ else None
    carries_terms = False
    if earlier and isinstance(estimator, MixedEstimator):
        carries_terms = may_carry_terms and can_carry(earlier, encoder)
        earlier, encoder = (earlier, earlier.encoder) if carries_terms else (None, encoder)

    splits, search, statistics = Splits.of(pipeline, source, totals), None, None
    if pipeline.search:
        estimator, search = _search(pipeline, estimator, source, encoder)
        model = estimator.model_
        plan = plan_fit(estimator, source, encoder, model)
    else:
        plan = plan_fit(estimator, source, encoder, earlier)
        statistics = splits.whole.statistics(plan.one_pass) if plan.one_pass else None
        model = plan.solve(statistics)
    moments = statistics.gathered() if statistics and not statistics.is_sharded else None
    trained = Trained(model, splits.held, search, moments, carries_terms)
    trained = replace(trained, latest=splits.period, statistics=statistics)
    if not pipeline.holdout:
        return trained

    trials = Trials(estimator, encoder, model, plan.one_pass)
    scored = trials.for_scores(splits.rest, given, splits.period is not None)
    for_gate = scored.get(OURS) if splits.for_gate is splits.rest else trials.ours(splits.for_gate)
    period = splits.period.describe() if splits.period else ""
    return replace(
        trained, period=period, trials=scored, gate_trial=for_gate and for_gate.for_workers()
    )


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

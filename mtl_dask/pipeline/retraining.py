"""One night in a work directory: take in files, score them, fit, judge, and add a version."""

import logging
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import date, datetime
from functools import cache, partial
from typing import Any, NamedTuple

from mtl_dask.errors import DataError
from mtl_dask.metrics.scores import Scores
from mtl_dask.model import Model
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.comparison import Status
from mtl_dask.pipeline.gate.contest import Champion
from mtl_dask.pipeline.gate.judging import judge
from mtl_dask.pipeline.gate.reference import read_reference
from mtl_dask.pipeline.gate.sample import Sample
from mtl_dask.pipeline.gate.scoring_input import draw_known
from mtl_dask.pipeline.registry.history import HistoryEntry
from mtl_dask.pipeline.registry.lock import Confirm
from mtl_dask.pipeline.registry.record import Outcome, Record
from mtl_dask.pipeline.registry.versions import Registry, State, Version, has_converged
from mtl_dask.pipeline.registry.workdir import Workdir, digest
from mtl_dask.pipeline.tracking.actuals import Tracking
from mtl_dask.pipeline.tracking.means import means_document
from mtl_dask.pipeline.training.cache import Cache
from mtl_dask.pipeline.training.carried_terms import rows_since_terms
from mtl_dask.pipeline.training.fitting import Trained, train
from mtl_dask.pipeline.training.incremental import Totals
from mtl_dask.pipeline.training.intake import take_in
from mtl_dask.pipeline.training.task_means import task_means
from mtl_dask.pipeline.training.window import WindowRows, no_rows

log = logging.getLogger(__name__)


class Night(NamedTuple):
    #: Draws a sample of the window, for a champion that kept none.
    sample: Callable[[], Sample]
    #: None if there was nothing new to fit.
    trained: Trained | None = None
    scores: Mapping[str, Scores] = {}
    history: Sequence[HistoryEntry] = ()


def retrain(
    pipeline: Pipeline, workdir: Workdir, as_of: date | None, record: Record, confirm: Confirm
) -> Night:
    """Fills in the record."""
    registry, today = Registry(workdir.registry), datetime.now(pipeline.zone).date()
    seen, day = registry.state(), as_of or today
    with record.stage("ingest"):
        intake = take_in(pipeline, workdir.store)
    record.files = intake.changes
    window = WindowRows(pipeline, intake, day, by_date=as_of is not None)
    record.as_of = str(day) if window.time else None
    if window.has_later_rows and as_of is None:
        log.warning("rows dated after today, %s, are left out: see --as-of", today)
    with record.stage("survey"):
        totals = Totals(window, Cache(workdir.cache), pipeline.holdout)
    _check(pipeline, totals.survey.days, day)
    record.rows = totals.survey.days.total()
    model_of = cache(registry.model)
    with record.stage("track"):
        history = Tracking(pipeline, workdir, window, model_of).update(record, confirm)

    sample = partial(draw_known, window.source(window.pieces), record.rows)
    keys = sorted(piece.key for piece in window.pieces)
    inputs = digest(_fitting_settings(pipeline), keys, window.half_life and day)
    if same := _fitted_already(seen, inputs):
        record.outcome, record.reason = Outcome.UNCHANGED, f"version {same.number} has these rows"
        lineage = registry.lineage(same)
        record.scores, record.held_out_rows = lineage["scores"], lineage["held_out_rows"]
        record.tasks, record.held_out_period = lineage["tasks"], lineage.get("held_out_period", "")
        return Night(sample)

    champion = (
        _champion(registry, seen.champion, model_of(seen.champion)) if seen.champion else None
    )
    source = window.source(window.pieces, aged_to=window.as_of)
    since = champion and rows_since_terms(pipeline, window, totals.survey.days, champion.lineage)
    with record.stage("fit"):
        earlier = champion.model if champion else None
        trained = train(pipeline, source, totals, earlier, since is not None)
    with record.stage("evaluate"):
        scores = trained.scores()
    with record.stage("gate"):
        verdict = judge(pipeline, window, totals.survey.days, trained, champion)
    trained.describe_in(record, scores)
    record.rows_accumulated = totals.rows_accumulated
    record.gate, record.drift = list(map(asdict, verdict.checks)), verdict.drift
    for check in verdict.checks if champion else ():
        if check.status == Status.NOT_CHECKED:
            log.info("Not checked: %s, since %s", check.check, check.detail)
    if verdict.drift:
        shown = [f"{name} ({index:.2f})" for name, index in verdict.drift.items()][:10]
        log.warning("features have drifted, by their stability index: %s", ", ".join(shown))

    models = {"model": trained.model}
    if trained.gate_trial:
        models["trial"] = trained.gate_trial
    lineage = _lineage(pipeline, window, totals, trained, record)
    if trained.carries_terms:
        lineage["rows_since_terms"] = since
    with record.stage("save"):
        kept = {"means": means_document(task_means(source, trained.statistics, trained.model))}
        if pipeline.gate.known_rows:
            kept["reference"] = verdict.reference.to_document()
        version = registry.write(models, kept, lineage, inputs)
    newer = champion and champion.lineage["as_of"]
    # A champion that was dated in the future by mistake must not bar every run until then.
    older = bool(newer and record.as_of and record.as_of < min(newer, str(today)))
    objection = ""
    if older:
        objection = f"the champion is as of a later date, {newer}"
    elif not has_converged(trained.model):
        # Wrong rows can be why, and then the gate has found them.
        objection = f"its solver did not converge. {verdict.objection}".strip()
    elif verdict.objection and pipeline.gate.enabled:
        number = seen.latest.number + 1 if seen.latest else 1
        command = shlex.join(["mtl-dask", "models", "promote", str(workdir.folder), str(number)])
        objection = f"{verdict.objection}To serve it all the same: {command}"
    confirm()
    entry = registry.add(version, seen, objection, counts=not older)
    assert entry.state.latest is not None
    record.outcome, record.reason = Outcome(entry.state.latest.outcome), entry.reason
    record.version = entry.versions[0]
    if not older:
        totals.tidy()
    return Night(sample, trained, scores, history)


def _check(pipeline: Pipeline, days: Counter[int], as_of: date) -> None:
    if not days:
        raise no_rows(pipeline, as_of)
    checks, newest = pipeline.checks, max(days)
    if checks.max_age_days is not None and as_of.toordinal() - newest > checks.max_age_days:
        raise DataError(
            f"the newest rows are of {date.fromordinal(newest)}, {as_of.toordinal() - newest} "
            f"day(s) before {as_of}, and checks.max_age_days is {checks.max_age_days}"
        )
    counts = {"min_rows": days.total(), "min_newest_day_rows": days[newest]}
    for name, rows in counts.items():
        if rows < (least := getattr(checks, name) or 0):
            raise DataError(f"there are {rows:,} rows, and checks.{name} is {least:,}")


def _fitting_settings(pipeline: Pipeline) -> dict[str, Any]:
    """Which files are read, and on which days, shows in the pieces themselves."""
    recipe = pipeline.recipe
    for key in ("source", "settle_seconds"):
        recipe["data"].pop(key, None)
    return recipe | {"window": pipeline.window.half_life_days, "model": sorted(pipeline.model)}


def _fitted_already(state: State, inputs: str) -> Version | None:
    """A version that only a pin held back gets another chance once that is released."""
    latest = state.latest
    if latest and latest.outcome == Outcome.PINNED and not state.pinned:
        latest = None
    return next((v for v in (state.champion, latest) if v and v.inputs == inputs), None)


def _champion(registry: Registry, version: Version, model: Model) -> Champion:
    lineage = registry.lineage(version)
    trial = registry.model(version, "trial") if "trial" in lineage["checksums"] else None
    return Champion(model, trial, lineage, read_reference(registry, version))


def _lineage(
    pipeline: Pipeline, window: WindowRows, totals: Totals, trained: Trained, record: Record
) -> dict[str, Any]:
    days, files = totals.survey.days, window.intake.manifest.files
    first, last = (str(date.fromordinal(end(days))) if window.time else None for end in (min, max))
    used = dict.fromkeys(piece.segment.file for piece in window.pieces)
    facts = ("as_of", "rows", "tasks", "held_out_rows", "scores", "search", "gate", "drift")
    return {
        "run": record.id,
        "created": record.started,
        "estimator": trained.model.estimator,
        "fitted": {k: v for k, v in trained.model.details.items() if isinstance(v, bool | float)},
        "first_day": first,
        "last_day": last,
        **{name: getattr(record, name) for name in facts},
        "held_out_period": record.held_out_period,
        "holdout": pipeline.holdout,
        "time": pipeline.data.time,
        "settings": pipeline.recipe,
        "files": [{"address": name, **files[name].fingerprint._asdict()} for name in used],
        "tables": window.intake.tables,
        "segments": {piece.segment.id: piece.content for piece in window.pieces},
    }

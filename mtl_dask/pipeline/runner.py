"""The one runner: data, fit, held-out scores, saved model, and what follows from it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import date
from functools import partial
from typing import Any

from mtl_dask.errors import DataError, LockedError, SettingsError, one_line
from mtl_dask.io.output import require_apart
from mtl_dask.metrics.scores import Scores
from mtl_dask.model import write_model
from mtl_dask.pipeline import publishing
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.gate.scoring_input import draw_known
from mtl_dask.pipeline.hooks import call_hooks
from mtl_dask.pipeline.registry.history import HistoryEntry
from mtl_dask.pipeline.registry.lock import locked
from mtl_dask.pipeline.registry.record import Outcome, Record, new_run_id, now
from mtl_dask.pipeline.registry.versions import Registry
from mtl_dask.pipeline.registry.workdir import Workdir
from mtl_dask.pipeline.retraining import retrain
from mtl_dask.pipeline.training.fitting import Trained, train
from mtl_dask.pipeline.training.intake import open_in_place

log = logging.getLogger(__name__)


def run_pipeline(
    pipeline: Pipeline, run_id: str | None = None, as_of: date | None = None
) -> Record:
    """Run on the current Dask client, else on threads. News goes to `logging`.

    A failure is recorded, and its hook is called, before it is raised.
    """
    record, workdir = Record(run_id or new_run_id(), pipeline.name), None
    try:
        require_runnable(pipeline, as_of)
        if pipeline.workdir is None:
            _fit_once(pipeline, record)
        else:
            workdir = claim_workdir(pipeline)
            workdir.write_record(record)
            _run_in(workdir, pipeline, as_of, record)
    except LockedError as error:
        record.outcome, record.reason = Outcome.LOCKED, str(error)
        log.warning("%s", error)
    except BaseException as error:
        record.outcome = Outcome.FAILED
        record.reason = one_line(error)
        raise
    finally:
        record.finished = now()
        # With the disk full, or the store out of reach, the first error is the one to show.
        with suppress(OSError) if record.outcome == Outcome.FAILED else nullcontext():
            if workdir:
                workdir.write_record(record)
        if pipeline.hooks:
            call_hooks(pipeline.hooks, record)
    return record


def require_runnable(pipeline: Pipeline, as_of: date | None) -> None:
    """What can be refused without reading a row."""
    if as_of and not (pipeline.workdir and pipeline.data.time):
        raise SettingsError("--as-of needs a pipeline with data.time and a workdir")
    if pipeline.model.type:
        inputs.build_estimator(pipeline, pipeline.model.type)
    publishing.require_room(pipeline)


def claim_workdir(pipeline: Pipeline) -> Workdir:
    """Open or create it, unless it overlaps the data or holds something else."""
    assert pipeline.workdir is not None
    folder = inputs.folder(pipeline, pipeline.workdir)
    require_apart(folder, pipeline.data.source)
    return Workdir.create(folder, pipeline.name)


def _fit_once(pipeline: Pipeline, record: Record) -> None:
    """With nowhere to keep a store, the files are read where they are."""
    assert pipeline.out is not None
    files = open_in_place(pipeline)
    if set_aside := sum(files.set_aside.values()):
        log.info("Set aside %s rows without a task or a target", f"{set_aside:,}")
    source = inputs.training_rows(pipeline, files)
    with record.stage("fit"):
        trained = train(pipeline, source)
    write_model(trained.model, inputs.folder(pipeline, pipeline.out))
    record.rows, record.outcome = files.n_rows or 0, Outcome.SAVED
    with record.stage("evaluate"):
        scores = trained.scores()
    trained.describe_in(record, scores)
    log.info("Saved a model of %s to %s", record.size, pipeline.out)
    if pipeline.scoring:
        record.scoring = publishing.score(
            pipeline, trained.model, partial(draw_known, source, record.rows), {}
        )
    _report(pipeline, record, trained, scores)


def _run_in(workdir: Workdir, pipeline: Pipeline, as_of: date | None, record: Record) -> None:
    with locked(workdir.folder) as confirm:
        night = retrain(pipeline, workdir, as_of, record, confirm)
        state = Registry(workdir.registry).state()
        record.champion = state.champion.number if state.champion else None
        record.stale = state.rejections >= pipeline.gate.stale_after
        _announce(record, state.rejections)
        try:
            if state.champion:
                confirm()
                with record.stage("publish"):
                    record.scoring = publishing.publish(
                        pipeline, workdir, state.champion, night.sample
                    )
        except DataError as error:
            # The run fails, and its reason is all that a hook sees of the rejection.
            if record.outcome == Outcome.REJECTED:
                raise DataError(
                    f"{error}. Version {record.version} was rejected too: {record.reason}"
                ) from error
            raise
        if night.trained:
            report = str(workdir.runs / record.id / "report.html")
            _report(pipeline, record, night.trained, night.scores, report, night.history)


def _report(
    pipeline: Pipeline,
    record: Record,
    trained: Trained,
    scores: Mapping[str, Scores],
    own: str = "",
    history: Sequence[HistoryEntry] = (),
) -> None:
    if pipeline.report and (places := [place for place in (own, pipeline.report_copy) if place]):
        with record.stage("report"):
            # Its plotting library is slow to import.
            from mtl_dask.pipeline.reporting import write_report

            write_report(pipeline, record, trained, scores, history, places)
        log.info("The report is %s", record.report)


def _announce(record: Record, rejections: int) -> None:
    for figures in record.realised:
        log.info("%s", _realised(figures))
    version = f"version {record.version}, of {record.size}"
    if record.outcome == Outcome.PROMOTED:
        log.info("Promoted %s", version)
    elif record.outcome == Outcome.UNCHANGED:
        log.info("Nothing new: %s; the champion is version %s", record.reason, record.champion)
    else:
        log.warning("%s, is not promoted: %s", version, record.reason)
    if record.stale:
        log.warning("the champion is stale: %s versions in a row were rejected", rejections)
    if record.decay:
        log.warning("accuracy has decayed: %s", record.decay)


def _realised(figures: Mapping[str, Any]) -> str:
    forms = {
        "loss": "{metric} {loss:.4g}",
        "relative_loss": "{relative_loss:.3g} times that of the tasks' means",
        "wape": "WAPE {wape:.1%}",
        "bias": "bias {bias:+.1%}",
        "coverage": "coverage {coverage:.1%}",
    }
    known = ", ".join(form for name, form in forms.items() if name in figures)
    return ("Version {version} on {rows:,} new rows: " + known).format(**figures)

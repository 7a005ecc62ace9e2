"""The one runner: data, fit, held-out scores, saved model."""

import logging
from functools import partial

from mtl_dask.data.encoding import fit_encoder
from mtl_dask.data.files import open_files
from mtl_dask.evaluation.metrics import evaluate
from mtl_dask.model import require_room_for_model, write_model
from mtl_dask.pipeline import inputs
from mtl_dask.pipeline.holdout import Holdout, scan_halves
from mtl_dask.pipeline.record import Outcome, Record, new_run_id
from mtl_dask.pipeline.spec import Pipeline
from mtl_dask.pipeline.training import train

log = logging.getLogger(__name__)


def run_pipeline(pipeline: Pipeline, run_id: str | None = None) -> Record:
    """Run on the current Dask client, else on threads. Progress goes to `logging`."""
    record = Record(run_id or new_run_id(), pipeline.name)
    out = inputs.folder(pipeline, pipeline.out or f"{pipeline.workdir}/model")
    require_room_for_model(out)
    files = open_files(pipeline.data.source, inputs.roles(pipeline), inputs.read_options(pipeline))
    source = inputs.training_rows(pipeline, files)
    estimator = inputs.estimator_for(pipeline, source)
    encoder = fit_encoder(source, pipeline.features)
    holdout = Holdout.of(pipeline.holdout, source.schema, pipeline.data.time)
    halves = partial(scan_halves, estimator, source, encoder, holdout)
    trained = train(estimator, source, encoder, holdout, halves)
    record.rows, record.tasks = source.n_rows or 0, len(trained.model.tasks)
    if trained.trials:
        for name, scores in evaluate(holdout.held(source), trained.trials).items():
            record.scores[name], record.held_out_rows = scores.overall, scores.rows
    write_model(trained.model, out)
    log.info("Saved a model of %s rows and %s tasks to %s", f"{record.rows:,}", record.tasks, out)
    record.outcome = Outcome.PROMOTED
    return record

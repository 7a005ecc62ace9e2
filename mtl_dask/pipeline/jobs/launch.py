"""Run a pipeline on its cluster, in this process or detached from it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import date
from functools import partial
from typing import Any

from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.core import progress
from mtl_dask.errors import ClusterError, MtlDaskError, SettingsError, one_line
from mtl_dask.pipeline.config.connection import on_cluster
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.hooks import call_hooks
from mtl_dask.pipeline.jobs.status import Job, Tracker
from mtl_dask.pipeline.jobs.termination import raise_on_sigterm
from mtl_dask.pipeline.registry.record import Outcome, Record, new_run_id, now
from mtl_dask.pipeline.runner import claim_workdir, require_runnable, run_pipeline

log = logging.getLogger("mtl_dask")


def launch(pipeline: Pipeline, scheduler: str | None = None, as_of: date | None = None) -> Record:
    """Run on the scheduler's cluster, else the pipeline's, else on threads. Main thread only."""
    run_id, job = new_run_id(), None
    with ExitStack() as stack:
        with _reporting_failure(pipeline, run_id):
            require_runnable(pipeline, as_of)
            if pipeline.workdir:
                job = Job(claim_workdir(pipeline), run_id)
                stack.enter_context(Tracker(job).tracking())
        return _run(pipeline, pipeline.cluster_at(scheduler), as_of, run_id, job)


def submit(
    pipeline: Pipeline, scheduler: str | None = None, as_of: date | None = None
) -> tuple[str, str]:
    """Start a run that outlives this process. Returns its id and the host that drives it.

    That is the scheduler's host if the cluster is running already, and otherwise this one.
    """
    from mtl_dask.cluster.detached import detach

    if pipeline.workdir is None:
        raise SettingsError("submit needs a pipeline with a workdir, where the run reports")
    run_id, cluster = new_run_id(), pipeline.cluster_at(scheduler)
    with _reporting_failure(pipeline, run_id):
        require_runnable(pipeline, as_of)
        job = Job(claim_workdir(pipeline), run_id)
    running = cluster if cluster and cluster.address else None
    with _reporting_failure(pipeline, run_id, job), _on(pipeline, running, drives=True) as client:
        job.beat("Starting")
        try:
            return run_id, detach(partial(_drive, pipeline, cluster, as_of, job), client)
        except ClusterError as error:
            job.end(error)
            raise


def _drive(
    pipeline: Pipeline,
    cluster: ClusterSettings | None,
    as_of: date | None,
    job: Job,
    scheduler: str | None,
) -> None:
    """All that a detached run's process does."""
    log.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
    raise_on_sigterm()
    tracker = Tracker(job)
    with tracker.tracking(), progress.listening(tracker.listen):
        try:
            if cluster and scheduler:
                cluster = cluster.at(scheduler)
            _run(pipeline, cluster, as_of, job.id, job)
        except Exception as error:
            if not isinstance(error, MtlDaskError | OSError):
                log.exception("unexpected %s", type(error).__name__)
            raise


def _run(
    pipeline: Pipeline,
    cluster: ClusterSettings | None,
    as_of: date | None,
    run_id: str,
    job: Job | None,
) -> Record:
    with ExitStack() as stack:
        with _reporting_failure(pipeline, run_id, job):
            if client := stack.enter_context(_on(pipeline, cluster)):
                workers, address = len(client.nthreads()), client.scheduler.address
                log.info("Running on %s worker(s) of %s", f"{workers:,}", address)
        return run_pipeline(pipeline, run_id, as_of)


def _on(
    pipeline: Pipeline, cluster: ClusterSettings | None, *, drives: bool = False
) -> AbstractContextManager[Any]:
    sources = [*pipeline.data.source, *(pipeline.scoring.source if pipeline.scoring else ())]
    if pipeline.search and pipeline.search.validation:
        sources.append(pipeline.search.validation)
    writes = [pipeline.workdir] if pipeline.workdir else []
    return on_cluster(pipeline, cluster, sources, writes, drives=drives)


@contextmanager
def _reporting_failure(pipeline: Pipeline, run_id: str, job: Job | None = None) -> Iterator[None]:
    """A run that fails before the runner has it is recorded and announced like any other."""
    record = Record(run_id, pipeline.name, outcome=Outcome.FAILED)
    try:
        yield
    except BaseException as error:
        record.reason, record.finished = one_line(error), now()
        if job:
            with suppress(OSError):
                job.workdir.write_record(record)
        if pipeline.hooks:
            call_hooks(pipeline.hooks, record)
        raise

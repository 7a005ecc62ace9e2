"""mtl-dask submit, status, logs and cancel"""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from mtl_dask.cli.common import Scheduler, Where, print_scores
from mtl_dask.cli.run import AsOf, PipelineFile, print_period
from mtl_dask.errors import SettingsError

if TYPE_CHECKING:
    from mtl_dask.pipeline.jobs.status import Job, Status

Run = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id.")]

#: How many of the latest runs `cancel` looks through, and how long it waits for one to stop.
_RECENT, _STOP_SECONDS = 100, 30


def submit(file: PipelineFile, scheduler: Scheduler = None, as_of: AsOf = None) -> None:
    """Start a run that goes on without this command, and print its id."""
    from mtl_dask.pipeline.jobs import launch
    from mtl_dask.pipeline.loading import load_pipeline

    run_id, host = launch.submit(load_pipeline(file), scheduler, as_of and as_of.date())
    print(run_id)
    print(f"Running on {host}. See: mtl-dask logs --follow {file} {run_id}", file=sys.stderr)


def status(
    where: Where,
    run: Run = None,
    last: Annotated[int, typer.Option(metavar="N", min=1, help="The runs to list.")] = 10,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, one run to a line.")] = False,
) -> None:
    """Show the state of one run, or of the latest runs."""
    from mtl_dask.pipeline.registry.workdir import as_json

    statuses = [job.status() for job in _jobs(where, run)[-last:]]
    for found in statuses:
        print(as_json(found).decode() if json else _line(found))
    if run and not json and (record := statuses[0].record):
        print_scores(record.scores, record.held_out_rows)
        print_period(record.held_out_period)


def logs(
    where: Where,
    run: Run = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends, and exit as it does.")
    ] = False,
) -> None:
    """Print the log of one run, or of the latest."""
    from mtl_dask.pipeline.jobs import status as jobs

    job = _jobs(where, run)[-1]
    for text in jobs.follow(job) if follow else [job.log()]:
        print(text, end="", flush=True)
    if follow:
        print(_line(found := job.status()), file=sys.stderr)
        raise typer.Exit(found.exit_code)


def cancel(where: Where, run: Run = None) -> None:
    """Stop a run, or the only one that is running. What it has committed stays whole."""
    from mtl_dask.pipeline.jobs.status import RUNNING

    known = _jobs(where, run)[-_RECENT:]
    running = [job for job in known if job.status().state == RUNNING]
    if not running:
        raise SettingsError(f"nothing to cancel: {_line(known[-1].status())}")
    if len(running) > 1:
        raise SettingsError(f"name the run to cancel: {', '.join(job.id for job in running)}")
    running[0].cancel()
    deadline = time.monotonic() + _STOP_SECONDS
    while (found := running[0].status()).state == RUNNING and time.monotonic() < deadline:
        time.sleep(0.2)
    print(f"{found.id} has been asked to stop" if found.state == RUNNING else _line(found))


def _jobs(where: str, run: str | None) -> list["Job"]:
    """The run that is named, or else all of them, oldest first."""
    from mtl_dask.pipeline.jobs.status import Job
    from mtl_dask.pipeline.opening import open_workdir

    workdir = open_workdir(where)
    names = [name for name in workdir.runs.children() if not name.startswith(".")]
    if jobs := [Job(workdir, name) for name in names if run in (None, name)]:
        return jobs
    raise SettingsError(f"{workdir.folder} has no {f'run {run}' if run else 'runs yet'}")


def _line(found: "Status") -> str:
    version = found.record and found.record.version and f"version {found.record.version}"
    details = "; ".join(text for text in (version, found.detail) if text)
    return f"{found.id}  {found.state:9}  {details}".rstrip()

"""mtl-dask schedule"""

import subprocess
import sys
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import typer

from mtl_dask.cli.common import Scheduler
from mtl_dask.cli.messages import JsonLogs, log, show_logs
from mtl_dask.cli.run import PipelineFile
from mtl_dask.errors import SettingsError


def schedule(
    file: PipelineFile,
    scheduler: Scheduler = None,
    once: Annotated[
        bool, typer.Option("--once", help="Run if a time has been missed, and then exit.")
    ] = False,
    upcoming: Annotated[
        int, typer.Option("--next", metavar="N", min=0, help="Print the next N times, and exit.")
    ] = 0,
    json_logs: JsonLogs = False,
) -> None:
    """Run a pipeline at the times of its cron expression, until stopped."""
    from mtl_dask.pipeline.jobs.schedule import fire_if_due, next_time, serve
    from mtl_dask.pipeline.loading import load_pipeline

    show_logs(json_logs)
    pipeline, now = load_pipeline(file), datetime.now(UTC)
    if (times := pipeline.schedule) is None:
        raise SettingsError(f'{file} needs a schedule, such as {{cron: "0 3 * * *"}}')
    if upcoming:
        for _ in range(upcoming):
            log.info("%s", now := next_time(times, now))
        return
    from mtl_dask.pipeline.runner import claim_workdir

    flags = ["--scheduler", scheduler] if scheduler else []
    flags += ["--json-logs"] if json_logs else []
    fire = partial(_run, [sys.executable, "-m", "mtl_dask", "run", str(file.absolute()), *flags])
    if once:
        log.info("The next run is at %s", fire_if_due(times, claim_workdir(pipeline), fire, now))
    else:
        serve(times, claim_workdir(pipeline), fire)


def _run(command: list[str]) -> None:
    """In a process of its own, which reads the file afresh and whose death ends only that run."""
    with subprocess.Popen(command) as process:
        try:
            log.info("The run ended with status %s", process.wait())
        finally:
            process.terminate()

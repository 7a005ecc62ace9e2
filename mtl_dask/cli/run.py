"""mtl-dask run"""

import json
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mtl_dask.cli.common import Scheduler, prepare_kernels, print_scores, working
from mtl_dask.cli.messages import JsonLogs, log, show_logs

if TYPE_CHECKING:
    from mtl_dask.pipeline.config.spec import Pipeline

PipelineFile = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", help="A pipeline file.")]
AsOf = Annotated[
    datetime | None,
    typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="The last day. Default: today."),
]

_LISTED_FILES = 20


def run(
    file: PipelineFile,
    scheduler: Scheduler = None,
    as_of: AsOf = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be read, and the memory needed.")
    ] = False,
    json_logs: JsonLogs = False,
) -> None:
    """Run a pipeline file. Exits with 0, or 1 if failed, 3 if rejected, 4 if locked."""
    show_logs(json_logs)
    prepare_kernels()
    from mtl_dask.pipeline.loading import load_pipeline

    pipeline, day = load_pipeline(file), as_of and as_of.date()
    if dry_run:
        _print_preview(pipeline, day)
    else:
        run_and_print(pipeline, scheduler, day, json_logs)


def run_and_print(
    pipeline: "Pipeline", scheduler: str | None, as_of: date | None = None, json_logs: bool = False
) -> None:
    from mtl_dask.pipeline.jobs.launch import launch
    from mtl_dask.pipeline.registry.workdir import as_json

    with working():
        record = launch(pipeline, scheduler, as_of)
    assert record.outcome is not None
    if json_logs:
        log.info("Finished", extra={"fields": {"record": json.loads(as_json(record))}})
    else:
        print_scores(record.scores, record.held_out_rows)
        print_period(record.held_out_period)
    raise typer.Exit(record.outcome.exit_code)


def print_period(period: str) -> None:
    if period:
        print(f"They are the latest, of {period}, predicted from the earlier rows.")


def _print_preview(pipeline: "Pipeline", as_of: date | None) -> None:
    from dask.utils import format_bytes

    from mtl_dask.core.limits import memory_limit
    from mtl_dask.pipeline.preview import preview

    with working():
        plan = preview(pipeline, as_of)
    size = format_bytes(sum(file.size for file in plan.to_read))
    log.info(f"Would read {len(plan.to_read):,} file(s) of {size}; {plan.unchanged:,} unchanged")
    for verb, files in (("read", plan.to_read), ("drop", plan.dropped)):
        for name in files[:_LISTED_FILES]:
            log.info("  %s %s", verb, name)
        if len(files) > _LISTED_FILES:
            log.info("  %s %s more", verb, len(files) - _LISTED_FILES)
    log.info(f"All files: {plan.rows:,} rows, {plan.tasks:,} tasks, {plan.features:,} features")
    groups = ", ".join(f"{name} ({count:,} levels)" for name, count in plan.groups.items())
    log.info("Model: %s%s", plan.estimator, groups and f", with the groups {groups}")
    if plan.days:
        log.info("Days: %s to %s", plan.days[0] or "the first", plan.days[1])
    needed, limit = format_bytes(plan.memory), format_bytes(memory_limit())
    log.info("Memory: about %s, of %s on this machine", needed, limit)

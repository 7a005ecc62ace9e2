"""mtl-dask run"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mtl_dask.cli.common import Scheduler, print_scores, show_logs, working

if TYPE_CHECKING:
    from mtl_dask.pipeline.spec import Pipeline

PipelineFile = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", help="A pipeline file.")]


def run(file: PipelineFile, scheduler: Scheduler = None) -> None:
    """Run a pipeline file."""
    from mtl_dask.pipeline.loading import load_pipeline

    run_and_print(load_pipeline(file), scheduler)


def run_and_print(pipeline: "Pipeline", scheduler: str | None) -> None:
    from mtl_dask.pipeline.runner import run_pipeline

    show_logs()
    with working(scheduler):
        record = run_pipeline(pipeline)
    print_scores(record.scores, record.held_out_rows)

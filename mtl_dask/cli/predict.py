"""mtl-dask predict"""

import warnings
from collections import Counter
from typing import Annotated, Any

import typer

from mtl_dask.cli.common import SavedModel, Scheduler, names, working
from mtl_dask.cli.reading import with_reading_flags
from mtl_dask.errors import NewTaskWarning


@with_reading_flags
def predict(
    model: SavedModel,
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Files, folders, globs or a store.")
    ],
    out: Annotated[str, typer.Option(metavar="PATH", help="Ends in .parquet, .csv or .zarr.")],
    keep: Annotated[
        str | None, typer.Option(metavar="A,B", help="Columns to copy beside the scores.")
    ] = None,
    quantiles: Annotated[
        str | None,
        typer.Option(metavar="P,Q", help="Add these quantiles of the outcome, as in 0.05,0.95."),
    ] = None,
    version: Annotated[
        int | None, typer.Option(metavar="N", help="Of a work directory. Default: its champion.")
    ] = None,
    scheduler: Scheduler = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Score rows with a model, and write the predictions in input order."""
    from mtl_dask.io.files import ReadOptions
    from mtl_dask.io.scoring import score_files
    from mtl_dask.model.intervals import checked_levels
    from mtl_dask.model.unseen import Unseen
    from mtl_dask.pipeline.opening import open_model
    from mtl_dask.storage.folder import Folder

    options, (fitted, number) = ReadOptions(**reading), open_model(model, version)
    constants = {} if number is None else {"model_version": number}
    kept = names(keep) or ()
    levels = [] if quantiles is None else checked_levels(names(quantiles)).tolist()
    with working(scheduler, data):
        scored = score_files(fitted, data, Folder.at(out), kept, options, constants, levels)
    print(f"Scored {scored.rows:,} rows into {out}")
    if scored.set_aside:
        print(f"Set aside {scored.set_aside:,} rows without a task")
    if rows := scored.new_task_rows:
        got = "the shared model" + (" and their groups' effects" if fitted.encoder.groups else "")
        message = f"{rows:,} row(s) of new tasks got {got}: see the column new_task"
        warnings.warn(message, NewTaskWarning, stacklevel=1)
    Unseen(0, Counter(scored.new_level_rows), scored.new_labels, scored.far_out_rows).warn()

"""mtl-dask explain"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtl_dask.cli.common import SavedModel, print_table

if TYPE_CHECKING:
    from mtl_dask.model import Model

#: More rows than this are no longer read on a screen.
SHOWN = 500


def explain(
    model: SavedModel,
    task: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Show this task. May be repeated.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Write the coefficient table, as .parquet or .csv."),
    ] = None,
) -> None:
    """Show what the tasks share and how each differs, by feature, in original units."""
    from mtl_dask.model import coefficient_table, feature_table
    from mtl_dask.pipeline.opening import open_model

    fitted, _ = open_model(model)
    if out is not None:
        print(f"Wrote {_write(fitted, task, model, out):,} coefficients to {out}")
        return
    table = coefficient_table(fitted, task) if task else feature_table(fitted)
    count, features = len(fitted.tasks), len(fitted.encoder.names)
    print(f"{fitted.estimator}: {count:,} task(s), {features:,} feature(s)\n")
    notes = []
    if "role" in table and (unused := table.role == "unused").any():
        table = table[~unused]
        notes.append(f"{unused.sum():,} unused feature(s) are left out.")
    if len(table) > SHOWN:
        notes.append(f"{len(table) - SHOWN:,} more row(s) are left out; --out writes them all.")
    if reason := fitted.details.get("no_uncertainty"):
        notes.append(f"No standard errors: {reason}.")
    shown = table[:SHOWN].dropna(axis=1, how="all")
    print_table(list(shown), shown.itertuples(index=False))
    if notes:
        print("", *notes, sep="\n")


def _write(model: "Model", tasks: list[str] | None, location: str, out: str) -> int:
    import numpy as np

    from mtl_dask.io.dataset import Dataset
    from mtl_dask.io.output import require_apart, write_output
    from mtl_dask.model import coefficient_table
    from mtl_dask.storage.folder import Folder

    output, labels = Folder.at(out), np.array(tasks, object) if tasks else model.tasks
    require_apart(output, [location])

    def columns(block: Any) -> Any:
        return dict(coefficient_table(model, labels[block.X[:, 0].astype(int)]).items())

    # The source's rows are the tasks, by number.
    return write_output(Dataset.from_arrays(np.arange(len(labels))[:, None]), columns, output)

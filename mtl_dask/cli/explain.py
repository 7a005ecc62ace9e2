"""mtl-dask explain"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtl_dask.cli.common import SavedModel, print_table
from mtl_dask.errors import printable

if TYPE_CHECKING:
    import pandas as pd

    from mtl_dask.model import Model

#: More rows than this are no longer read on a screen.
SHOWN = 500


def explain(
    model: SavedModel,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Show this task, or level of --group. May be repeated."),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show this group's levels, not the tasks.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Write the coefficient table, as .parquet or .csv."),
    ] = None,
) -> None:
    """Show where the variation lies, what the tasks share and how each differs."""
    from mtl_dask.model import coefficient_table, feature_table
    from mtl_dask.model.table import error_caveat, level_labels
    from mtl_dask.pipeline.opening import open_model

    fitted, _ = open_model(model)
    labels = level_labels(fitted, fitted.task_group if group is None else group)
    if out is not None:
        print(f"Wrote {_write(fitted, task or labels, group, model, out):,} coefficients to {out}")
        return
    is_summary = not task and group is None
    if is_summary:
        table = feature_table(fitted)
    else:
        table = coefficient_table(fitted, task or labels[:SHOWN], group)
    count, features = len(fitted.tasks), len(fitted.encoder.names)
    family = f", {fitted.family.name} with the {fitted.family.link} link" if fitted.family else ""
    print(f"{fitted.estimator}: {count:,} task(s), {features:,} feature(s){family}\n")
    if is_summary and fitted.terms:
        _print_variation(fitted)
    notes = []
    if "role" in table and (unused := table.role == "unused").any():
        table = table[~unused]
        notes.append(f"{unused.sum():,} unused feature(s) are left out.")
    rows = len(table) if is_summary or task else len(table) // len(labels[:SHOWN]) * len(labels)
    if rows > SHOWN:
        notes.append(f"{rows - SHOWN:,} more row(s) are left out; --out writes them all.")
    if forms := fitted.details.get("stepped_down"):
        notes.append(
            f"The fit stepped down to {', and then to '.join(forms)}, "
            "which did clearly better on rows that were left out."
        )
    if reason := fitted.details.get("no_uncertainty"):
        notes.append(f"No standard errors: {reason}.")
    elif "shared_se" in table and (caveat := error_caveat(fitted)):
        notes.append(caveat)
    _print_frame(table[:SHOWN])
    if notes:
        print("", *notes, sep="\n")


def _print_variation(model: "Model") -> None:
    from mtl_dask.model.table import variation_summary, variation_table

    table = variation_table(model)
    if len(table):
        print(printable(variation_summary(model)), end="\n\n")
        _print_frame(table[:SHOWN].assign(share=table["share"].map("{:.1%}".format)))
        print()


def _print_frame(frame: "pd.DataFrame") -> None:
    shown = frame.dropna(axis=1, how="all")
    cells = shown.astype(object).where(shown.notna(), None)
    print_table(list(shown), cells.itertuples(index=False))


def _write(model: "Model", levels: Any, group: str | None, location: str, out: str) -> int:
    import numpy as np

    from mtl_dask.io.dataset import Dataset
    from mtl_dask.io.output import require_apart, write_output
    from mtl_dask.model import coefficient_table
    from mtl_dask.storage.folder import Folder

    output, labels = Folder.at(out), np.array(levels, object)
    require_apart(output, [location])

    def columns(block: Any) -> Any:
        return dict(coefficient_table(model, labels[block.X[:, 0].astype(int)], group).items())

    # The source's rows are the levels, by number.
    return write_output(Dataset.from_arrays(np.arange(len(labels))[:, None]), columns, output)

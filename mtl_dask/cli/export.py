"""mtl-dask export"""

from typing import Annotated

import typer

from mtl_dask.cli.common import SavedModel
from mtl_dask.errors import StorageError
from mtl_dask.formula.dialects import DIALECTS


def export(
    model: SavedModel,
    sql: Annotated[str, typer.Option(metavar="DIALECT", help=f"One of {', '.join(DIALECTS)}.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
) -> None:
    """Write one SELECT that scores the table `input`, and the tables that it joins."""
    from mtl_dask.io.sql_export import QUERY, export_sql
    from mtl_dask.pipeline.opening import is_pipeline, open_workdir
    from mtl_dask.storage.folder import Folder
    from mtl_dask.storage.model_files import champion

    place = open_workdir(model).folder if is_pipeline(model) else Folder.at(model)
    output = Folder.at(out)
    folder, _ = champion(place)
    if f"{output}/".startswith(f"{folder}/"):
        raise StorageError(f"{folder} is for the model alone, but the output lies in it")
    export_sql(folder, sql, output)
    print(f"Wrote {QUERY} and {len(output.names()) - 1:,} table(s) to {output}")

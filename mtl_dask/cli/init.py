"""mtl-dask init"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtl_dask.cli.reading import with_reading_flags
from mtl_dask.errors import StorageError

Column = Annotated[str | None, typer.Option(metavar="COL", help="Default: a guess, so marked.")]


@with_reading_flags
def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or quoted glob.")],
    task: Column = None,
    target: Column = None,
    time: Column = None,
    out: Annotated[Path, typer.Option(metavar="PATH")] = Path("pipeline.yaml"),
    *,
    reading: dict[str, Any],
) -> None:
    """Write a starter pipeline file for some data."""
    from mtl_dask.pipeline.config.starter import starter
    from mtl_dask.storage.folder import Folder

    if out.exists():
        raise StorageError(f"{out} exists already: choose another --out")
    text = starter(data, out, {"task": task, "target": target, "time": time}, reading)
    Folder.at(out.parent).write(out.name, text.encode(), replace=False)
    print(f"{text}\nWrote {out}. Check it, and then: mtl-dask run {out}")

"""mtl-dask ingest"""

from typing import Annotated, Any

import typer

from mtl_dask.cli.common import Scheduler, Target, Task, names, working
from mtl_dask.cli.reading import with_reading_flags


def _columns(text: str, metavar: str = "A,B") -> Any:
    return typer.Option(metavar=metavar, help=text)


@with_reading_flags
def ingest(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs or zarr groups.")
    ],
    task: Task,
    target: Target,
    out: Annotated[str, typer.Option(metavar="STORE", help="The store to create or add to.")],
    features: Annotated[str | None, _columns("Default: all the other columns.")] = None,
    categorical: Annotated[str | None, _columns("Features whose numbers are only names.")] = None,
    group: Annotated[list[str] | None, _columns("A grouping; repeat for more.", "COL")] = None,
    weight: Annotated[str | None, _columns("The sample weights.", "COL")] = None,
    offset: Annotated[str | None, _columns("A known part of each prediction.", "COL")] = None,
    keep: Annotated[str | None, _columns("Keys: stored, but no features.")] = None,
    time: Annotated[str | None, _columns("Kept, with its range for each segment.", "COL")] = None,
    mirror: Annotated[
        bool, typer.Option("--mirror", help="Drop the stored files that are no longer listed.")
    ] = False,
    scheduler: Scheduler = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Copy new and changed files into a store, which is many times faster to read."""
    from mtl_dask.core.schema import Roles
    from mtl_dask.io.files import ReadOptions, list_files
    from mtl_dask.io.output import require_apart
    from mtl_dask.io.store import prune, update_store
    from mtl_dask.storage.folder import Folder

    options, store = ReadOptions(**reading), Folder.at(out)
    groups = [name for each in group or () for name in names(each) or () if name != task]
    levels = tuple(dict.fromkeys([*(names(categorical) or ()), *groups]))
    if chosen := names(features):
        chosen = tuple(dict.fromkeys([*chosen, *groups]))
    roles = Roles(task, names(target) or (), chosen, levels, weight, offset, names(keep) or ())
    require_apart(store, sources)
    files = list_files(sources, options)
    with working(scheduler, sources, [out]):
        update = update_store(store, files, roles, options, time=time, mirror=mirror)
    manifest, fresh = update.manifest, update.added + update.replaced
    print(
        f"{len(update.added):,} files added, {len(update.replaced):,} replaced, "
        f"{len(update.dropped):,} dropped, {len(files) - len(fresh):,} unchanged"
    )
    if set_aside := sum(manifest.files[address].set_aside for address in fresh):
        print(f"Set aside {set_aside:,} rows without a task or a target")
    print(f"{out} holds {manifest.rows:,} rows from {len(manifest.files):,} files")
    if update.replaced or update.dropped:
        prune(store)

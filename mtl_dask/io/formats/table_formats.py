"""Folders whose files are only rows of a table if its log says so."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import PurePosixPath

from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.formats.delta import LOG
from mtl_dask.storage.folder import Folder

_DELTA = "a Delta table"
#: A path that only such a table has, from the table's folder down.
_SIGNS = {
    _DELTA: rf"{LOG}/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
    "a Hudi table": r"\.hoodie/",
    "a Paimon table": r"snapshot/snapshot-\d",
    "the output of a Spark stream": r"_spark_metadata/",
    "a DuckLake table": r"ducklake-[-0-9a-f]{36}[^/]*\.parquet",
}
_SIGN = re.compile("(?:^|/)(?:" + "|".join(f"({sign})" for sign in _SIGNS.values()) + ")")
_LOG_FOLDERS = (LOG, "metadata", ".hoodie", "_spark_metadata")


def delta_tables(root: Folder, data: Collection[str], listed: Iterable[str] | None) -> list[Folder]:
    """The Delta tables that the `data` files below a folder belong to. Other formats are refused.

    `listed` are all the files below it, where those are known. Otherwise logs are looked for.
    """
    addresses = [f"{root}/{name}" for name in (data if listed is None else listed)]
    folders = {root}.union(root / name for name in _parents(data)) if listed is None else set()
    for folder in (*folders, *_tables_above(root)):
        # Credentials may not reach beyond the data itself.
        with suppress(StorageError, PermissionError, FileNotFoundError):
            for log in _LOG_FOLDERS:
                addresses += [f"{folder}/{log}/{name}" for name in (folder / log).children()]
    kinds: dict[str, str] = {}
    for sign in filter(None, map(_SIGN.search, addresses)):
        # A Delta table may also publish Iceberg's or Hudi's metadata.
        if kinds.get(table := sign.string[: sign.start()]) != _DELTA:
            kinds[table] = next(compress(_SIGNS, sign.groups()))
    tables = []
    for table, kind in kinds.items():
        inside = (f"{root}/{name}".startswith(f"{table}/") for name in data)
        # A partition of a Delta table need not have a folder.
        if not f"{root}/".startswith(f"{table}/") and not any(inside):
            continue
        if kind != _DELTA:
            raise DataError(
                f"{table} is {kind}, whose folder may hold deleted or unfinished rows: "
                "export its current rows to Parquet, or convert it to a Delta table"
            )
        tables.append(replace(root, address=table))
    return tables


def _parents(names: Iterable[str]) -> set[str]:
    """The folders on the way to files, but for partitions, which are no tables."""
    folders = {PurePosixPath(name.rpartition("/")[0]) for name in names}
    every = (path for folder in folders for path in (folder, *folder.parents))
    return {str(path) for path in every if path.name and "=" not in path.name}


def _tables_above(folder: Folder) -> list[Folder]:
    """Where the table would be if the folder were one of its partitions, or Iceberg's `data`."""
    above, name = folder.split()
    return [above, *_tables_above(above)] if "=" in name or name == "data" else []

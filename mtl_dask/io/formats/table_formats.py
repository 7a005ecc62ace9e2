"""Folders whose files are only rows of a table if its log says so."""

import re
from collections.abc import Iterable
from contextlib import suppress

from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.formats.delta import LOG
from mtl_dask.storage.folder import Folder

#: A path that only such a table has, from the table's folder down.
_SIGNS = {
    "a Delta table": rf"{LOG}/",
    "an Iceberg table": r"metadata/[^/]*\.metadata\.json",
    "a Hudi table": r"\.hoodie/",
    "a Paimon table": r"snapshot/snapshot-\d",
    "the output of a Spark stream": r"_spark_metadata/",
    "a DuckLake table": r"ducklake-[-0-9a-f]{36}[^/]*\.parquet",
}
_SIGN = re.compile("(?:^|/)(?:" + "|".join(f"({sign})" for sign in _SIGNS.values()) + ")")
_LOG_FOLDERS = (LOG, "metadata", ".hoodie", "_spark_metadata")


def delta_tables(root: Folder, names: Iterable[str], unlisted: Iterable[str]) -> list[Folder]:
    """The Delta tables that files below a folder may belong to. Other such formats are refused.

    `unlisted` are the folders below it whose contents are only partly among the `names`.
    """
    addresses = [f"{root}/{name}" for name in names]
    for folder in (*(root / name if name else root for name in unlisted), *_tables_above(root)):
        # Credentials may not reach beyond the data itself.
        with suppress(StorageError, PermissionError, FileNotFoundError):
            for log in _LOG_FOLDERS:
                addresses += [f"{folder}/{log}/{name}" for name in (folder / log).children()]
    tables = {}
    for address in addresses:
        if sign := _SIGN.search(address):
            table, kind = address[: sign.start()], list(_SIGNS)[(sign.lastindex or 0) - 1]
            if sign.lastindex != 1:
                raise DataError(
                    f"{table} is {kind}, whose folder may hold deleted or unfinished rows: "
                    "export its current rows to Parquet, or convert it to a Delta table"
                )
            tables[table] = Folder(table, root.options)
    return list(tables.values())


def _tables_above(folder: Folder) -> list[Folder]:
    """Where the table would be if the folder were one of its partitions, or Iceberg's `data`."""
    above, name = folder.split()
    return [above, *_tables_above(above)] if "=" in name or name == "data" else []

"""Delta Lake tables. `deltalake` reads the log, and the files that it names are read as Parquet."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mtl_dask.errors import DataError, SettingsError, first_line
from mtl_dask.io.formats.input_file import FileChangedError, InputFile
from mtl_dask.storage.folder import Fingerprint, Folder

LOG = "_delta_log"
#: What a table may demand of its readers.
_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}


@dataclass(frozen=True)
class DeltaFile(InputFile):
    """A data file of the table in `folder`. Its fingerprint covers what the log says of it."""

    table_version: int
    #: The table's columns, by the names or by the Parquet field ids that they have in files.
    fields: dict[str | int, pa.Field] = field(compare=False, repr=False)
    #: The partition columns, whose one value for the whole file is in the log.
    constants: dict[str, pa.Scalar] = field(compare=False, repr=False)
    #: The numbers of the rows that have been deleted from it.
    deleted: np.ndarray = field(compare=False, repr=False)

    @property
    def partition(self) -> dict[str, str | None]:
        """The names of its folders mean nothing."""
        return {}

    def require_unchanged(self) -> None:
        """A data file is never changed, but a vacuum deletes it."""
        found = self.folder.fingerprint(self.name)
        if found is None or found.size != self.size:
            raise FileChangedError(
                f"{self} is missing or altered, though version {self.table_version} "
                "of its Delta table lists it"
            )


def table_files(folder: Folder, version: int | None = None) -> list[DeltaFile]:
    """The files that make up a version of a table, by default the latest, sorted by name."""
    with _opened(folder, version) as table:
        version, schema = table.version(), pa.schema(table.schema().to_arrow())
        actions, deleted = pa.table(table.get_add_actions()), _deleted_rows(table)
        keys = table.metadata().partition_columns
        mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    fields = {_stored_as(each, mode.lower()): each for each in schema}
    # A new column changes no row of an older file, but a renamed or dropped one does.
    mapping = sorted((own, each.name) for own, each in fields.items() if own != each.name)
    files = []
    for row, path in enumerate(map(unquote, actions["path"].to_pylist())):
        if ":/" in path or path.startswith("/"):
            raise DataError(f"the Delta table {folder} is a shallow clone: read its source table")
        constants = {key: actions["partition"][row][key] for key in keys}
        gone = deleted.pop(path, np.empty(0, np.int64))
        digest = hashlib.sha256(repr((mapping, [*map(str, constants.values())])).encode())
        digest.update(gone.tobytes())
        state = f"{actions['modification_time'][row]}-{digest.hexdigest()[:16]}"
        fingerprint = Fingerprint(actions["size_bytes"][row].as_py(), state)
        files.append(
            DeltaFile(folder, path, fingerprint, "parquet", version, fields, constants, gone)
        )
    if deleted:
        raise DataError(
            f"the Delta table {folder} deletes rows of {min(deleted)}, not of its files"
        )
    return sorted(files, key=str)


def table_versions(files: Iterable[InputFile]) -> dict[str, int]:
    """The version of each table that some of the files belong to, by its address."""
    return {str(file.folder): file.table_version for file in files if isinstance(file, DeltaFile)}


def superseded(addresses: Iterable[str], files: Iterable[InputFile]) -> set[str]:
    """Those addresses that lie in the files' tables, but are no longer part of them."""
    addresses, found = list(addresses), set()
    for folder, version in {(f.folder, f.table_version) for f in files if isinstance(f, DeltaFile)}:
        if inside := {address for address in addresses if address.startswith(f"{folder}/")}:
            found |= inside - set(map(str, table_files(folder, version)))
    return found


def _stored_as(column: pa.Field, mapping_mode: str) -> str | int:
    if mapping_mode == "id":
        return int(column.metadata[b"delta.columnMapping.id"])
    if mapping_mode == "name":
        return column.metadata[b"delta.columnMapping.physicalName"].decode()
    return column.name


@contextmanager
def _opened(folder: Folder, version: int | None) -> Iterator[Any]:
    try:
        import deltalake
    except ImportError as error:
        message = f"{folder} is a Delta table: to read it, install 'mtl-dask[delta]'"
        raise SettingsError(message) from error
    try:
        options = None if folder.is_local else _storage_options(folder)
        table = deltalake.DeltaTable(folder.url, version, options)
        if others := set(table.protocol().reader_features or ()) - _FEATURES:
            raise DataError(f"the Delta table {folder} uses {min(others)}, which cannot be read")
        yield table
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise DataError(f"the Delta table {folder} cannot be read: {first_line(error)}") from error


def _storage_options(folder: Folder) -> dict[str, str]:
    """deltalake has a client of its own, which takes the settings of ours as text."""
    store = folder.store
    options = {**store.config, **(store.client_options or {})}
    if store.credential_provider is not None:
        options |= store.credential_provider()
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in options.items()
        if value is not None and name not in ("bucket", "expires_at")
    }


def _deleted_rows(table: Any) -> dict[str, np.ndarray]:
    """The numbers of each file's deleted rows, by its path in the table."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    root, deleted = unquote(table.table_uri), {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            path = unquote(uri.as_py()).removeprefix(root).removeprefix("/")
            deleted[path] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted

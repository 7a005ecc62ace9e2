"""A pipeline's work directory, and the JSON documents in it."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from pydantic_core import to_json

from mtl_dask.errors import StorageError
from mtl_dask.pipeline.registry.record import Outcome, Record
from mtl_dask.storage import documents
from mtl_dask.storage.folder import Bytes, Folder
from mtl_dask.storage.model_files import WORKDIR_VERSION, read_document

RELEASE = version("mtl-dask")
_MARKER, _RECORD = "workdir.json", "record.json"


@dataclass(frozen=True)
class Workdir:
    folder: Folder

    @classmethod
    def create(cls, folder: Folder, name: str) -> Self:
        """Open a pipeline's work directory, which may not exist yet."""
        if not require_room_for_workdir(folder, name):
            try:
                write_document(folder, _MARKER, "workdir", {"pipeline": name}, replace=False)
            except FileExistsError:
                require_room_for_workdir(folder, name)
        return cls(folder)

    @classmethod
    def open(cls, folder: Folder) -> Self:
        if not is_workdir(folder):
            raise StorageError(f"{folder} is no work directory: no pipeline has run there")
        read_document(folder, _MARKER)
        return cls(folder)

    @property
    def store(self) -> Folder:
        return self.folder / "store"

    @property
    def cache(self) -> Folder:
        return self.folder / "cache"

    @property
    def registry(self) -> Folder:
        return self.folder / "registry"

    @property
    def history(self) -> Folder:
        return self.folder / "history"

    @property
    def runs(self) -> Folder:
        return self.folder / "runs"

    def write_record(self, record: Record) -> None:
        write_document(self.runs / record.id, _RECORD, "run", vars(record))

    def read_record(self, run_id: str) -> Record | None:
        try:
            document = read_document(self.runs / run_id, _RECORD)
        except FileNotFoundError:
            return None
        fields = {name: document[name] for name in Record.__dataclass_fields__ & document.keys()}
        fields["outcome"] = fields["outcome"] and Outcome(fields["outcome"])
        return Record(**fields)


def is_workdir(folder: Folder) -> bool:
    return folder.fingerprint(_MARKER) is not None


def require_room_for_workdir(folder: Folder, name: str) -> bool:
    """Refuse a place that holds anything else. Returns whether the work directory is there."""
    # Listed first, since another run may be creating it at this moment.
    others = [child for child in folder.children() if child != "runs" and child[0] != "."]
    if is_workdir(folder):
        if (owner := read_document(folder, _MARKER)["pipeline"]) != name:
            raise StorageError(f"{folder} is the work directory of {owner!r}, not of {name!r}")
        return True
    if others or folder.is_file():
        problem = f"holds {others[0]}" if others else "is a file"
        raise StorageError(f"{folder} {problem}, so it cannot become a work directory")
    return False


def as_json(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON: a number that is not defined becomes null."""
    return to_json(value, indent=indent, inf_nan_mode="null", fallback=lambda item: item.tolist())


def packed(document: Any) -> bytes:
    """A line of JSON, and then the arrays that it refers to."""
    values, arrays = documents.dump(document)
    return b"\n".join([json.dumps(values).encode(), arrays])


def unpacked(data: Bytes) -> Any:
    body = io.BytesIO(data)
    return documents.restore(json.loads(body.readline()), body)


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def write_document(
    folder: Folder, name: str, kind: str, fields: Mapping[str, Any], *, replace: bool = True
) -> str:
    """Returns the SHA-256 of what it wrote."""
    header = {
        "format": f"mtl-dask {kind}",
        "format_version": WORKDIR_VERSION,
        "written_by": RELEASE,
    }
    folder.write(name, data := as_json(header | dict(fields), indent=1), replace=replace)
    return hashlib.sha256(data).hexdigest()

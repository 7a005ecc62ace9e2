"""Find a model's two files, in its own folder or in a work directory, and read them intact.

Only NumPy is needed, so a folder here is any `ReadableFolder`.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, Self, TypeVar

from mtl_dask.errors import StorageError, first_line, require_intact, require_known_format

FORMAT, VERSION = "mtl-dask model", 3
HEADER = "model.json"
#: Format 1 has no time in the name.
ARRAYS = re.compile(r"arrays-(?:(?P<time>\d+)-)?[0-9a-f]{16}\.npz")
#: Of every document in a work directory, and of its layout.
WORKDIR_VERSION = 2
_LOAD_ATTEMPTS = 100
_LOG_LINEAR = ("poisson", "negative_binomial", "tweedie", "gamma")

Header = dict[str, Any]


class ReadableFolder(Protocol):
    def __truediv__(self, name: str) -> Self: ...
    def read(self, name: str) -> bytes: ...
    def children(self) -> list[str]: ...


Place = TypeVar("Place", bound=ReadableFolder)


def read_header(folder: ReadableFolder) -> Header | None:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        header: Header = json.loads(folder.read(HEADER))
        if header["format"] == FORMAT:
            return header
    return None


def read_files(folder: ReadableFolder) -> tuple[Header, bytes]:
    """A model.json and its arrays, both intact. A save between the two reads means a new try."""
    missing = None
    for _ in range(_LOAD_ATTEMPTS):
        if (header := read_header(folder)) is None:
            raise StorageError(f"{folder} is not a saved model: it has no valid {HEADER}")
        found, name = header["version"], header["arrays"]
        require_known_format(folder, "model format", found, VERSION, header["written_by"])
        if found > 1:
            require_intact(folder / HEADER, digest(header["model"]), header["model_sha256"])
        if not ARRAYS.fullmatch(name):
            raise StorageError(f"{folder / HEADER} is damaged: it names no file of arrays")
        if name == missing:
            raise StorageError(f"{folder / name} is missing")
        try:
            arrays = folder.read(name)
        except FileNotFoundError:
            missing = name
            continue
        require_intact(folder / name, hashlib.sha256(arrays).hexdigest(), header["sha256"])
        return header, arrays
    raise StorageError(f"{folder} is being replaced faster than it can be read")


def upgraded(header: Header) -> dict[str, Any]:
    """A header's model, with whatever its format left unsaid."""
    model: dict[str, Any] = header["model"]
    if header["version"] < 3 and (model.get("family") or {}).get("name") in _LOG_LINEAR:
        return model | {"most_variance": 2.0}
    return model


@contextmanager
def blaming(header: object) -> Iterator[None]:
    """For reading a model whose checksums hold, but whose parts may not fit together."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise StorageError(f"{header} is damaged: {problem}") from error


def digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def champion(folder: Place) -> tuple[Place, int | None]:
    """The folder of a work directory's champion, and its number; or else the folder itself."""
    try:
        read_document(folder, "workdir.json")
    except (FileNotFoundError, NotADirectoryError):
        return folder, None
    registry = folder / "registry"
    entries = [name for name in (registry / "log").children() if name[0].isdigit()]
    try:
        state = read_document(registry / "log", max(entries))["entry"]["state"] if entries else None
        if (version := state and state["champion"]) is None:
            raise StorageError(f"{registry} has no champion: no run has promoted a model")
        place = registry / "versions" / version["folder"]
        lineage = read_document(place, "version.json", version["sha256"])
        read_checked(place / "model", HEADER, lineage["checksums"]["model"])
        return place / "model", version["number"]
    except (KeyError, TypeError) as error:
        raise StorageError(f"{registry} is damaged: it lacks {error}") from error


def read_checked(folder: ReadableFolder, name: str, checksum: str | None) -> bytes:
    data = folder.read(name)
    if checksum is not None:
        require_intact(folder / name, hashlib.sha256(data).hexdigest(), checksum)
    return data


def read_document(folder: ReadableFolder, name: str, checksum: str | None = None) -> dict[str, Any]:
    """The fields of a work directory's document, or FileNotFoundError."""
    data = read_checked(folder, name, checksum)
    try:
        fields: dict[str, Any] = json.loads(data)
        found, writer = fields["format_version"], fields["written_by"]
        require_known_format(folder / name, "format", found, WORKDIR_VERSION, writer)
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{folder / name} is damaged") from error
    return fields

"""Paths, folders and globs, listed once into files that are known by their fingerprints."""

import glob
import hashlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.utils import glob_translate

from mtl_dask.data.formats.options import ReadOptions
from mtl_dask.errors import DataError, MtlDaskError, StorageError, first_line
from mtl_dask.storage import Fingerprint, Folder, Location

_FORMATS = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".svmlight", ".svm", ".libsvm"], "svmlight"),
}
#: Tables when they are asked for by name, but more often notes when they lie in a folder.
_PLAIN = (".txt", ".dat")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}
_DAMAGE = (pa.ArrowException, OSError, EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)
_WILDCARD = re.compile(r"[*?\[]")


class FileChangedError(StorageError):
    """A file is no longer the one that was listed. Listing again will find the new one."""


@dataclass(frozen=True)
class InputFile:
    folder: Folder
    name: str
    fingerprint: Fingerprint
    format: str

    def __str__(self) -> str:
        return str(self.folder / self.name)

    @property
    def size(self) -> int:
        return self.fingerprint.size

    @property
    def codec(self) -> str | None:
        return _CODECS.get(PurePosixPath(self.name).suffix.lower())

    @property
    def partition(self) -> dict[str, str | None]:
        """The Hive keys in the names of the folders directly above the file."""
        keys: dict[str, str | None] = {}
        for folder in reversed(str(self).split("/")[:-1]):
            key, equals, value = map(unquote, folder.partition("="))
            if not (key and equals):
                break
            keys = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value} | keys
        return keys

    def require_unchanged(self) -> None:
        if _fingerprint(self.folder, self.name) != self.fingerprint:
            raise FileChangedError(f"{self} was changed or deleted while it was being read")

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The stored bytes. On leaving, it is certain that they were those of the listed file."""
        try:
            if self.folder.is_local:
                raw = pa.OSFile(str(self))
            else:
                raw = pa.PythonFile(self.folder.open(self.name, self.size), "r")
            with raw:
                yield raw
        except (MtlDaskError, *_DAMAGE) as error:
            self.require_unchanged()
            if isinstance(error, MtlDaskError | MemoryError):
                raise
            raise DataError(
                f"{self} cannot be read as {self.format}: {first_line(error)}"
            ) from error
        self.require_unchanged()

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[pa.NativeFile]:
        """The content as a stream of UTF-8."""
        with self.open() as raw:
            try:
                stream = self._decompressed(raw)
                yield pa.transcoding_input_stream(stream, encoding, "utf-8")
            except UnicodeError as error:
                raise self.not_text(encoding) from error

    def not_text(self, encoding: str) -> DataError:
        return DataError(f"{self} is not {encoding} text: set encoding, such as cp1252 or utf-16")

    def _decompressed(self, raw: pa.NativeFile) -> pa.NativeFile:
        if self.codec not in ("xz", "zip"):
            buffer_size = None if self.folder.is_local or not self.codec else 2**22
            return pa.input_stream(raw, self.codec, buffer_size)
        buffered: Any = io.BufferedReader(raw, 2**20)
        if self.codec == "xz":
            return pa.PythonFile(lzma.LZMAFile(buffered), "r")
        archive = zipfile.ZipFile(buffered)
        members = [name for name in archive.namelist() if _visible(name) and name[-1] != "/"]
        if len(members) != 1:
            raise DataError(f"{self} holds {len(members)} files, not one: unpack it")
        return pa.PythonFile(archive.open(members[0]), "r")


def list_files(
    locations: Sequence[Location], options: ReadOptions, *, allow_empty: bool = False
) -> list[InputFile]:
    """The files at each location in turn, sorted by name and once each."""
    files: dict[str, InputFile] = {}
    for location in locations:
        place = Folder.at(location, options.storage_options)
        found = _files_at(place, options)
        if not found and not allow_empty:
            if place.children():
                raise DataError(f"{place} holds no Parquet, CSV or svmlight file: set format")
            raise StorageError(f"there is no data at {place}")
        files |= {str(file): file for file in found}
    return list(files.values())


def split_pattern(place: Folder) -> tuple[Folder, str]:
    """The folder above a location's first wildcard, and the pattern below it, if there is one."""
    pattern = ""
    while _WILDCARD.search(place.address) and not (place.is_local and Path(place.address).exists()):
        place, name = place.split()
        if not name:
            break
        pattern = f"{name}/{pattern}".rstrip("/")
    return place, pattern


def would_list(place: Folder, address: str) -> bool:
    """Whether a location takes in the file at an address: as itself, inside it or by a pattern."""
    root, pattern = split_pattern(place)
    if not pattern or not address.startswith(f"{root}/"):
        return f"{address}/".startswith(f"{place}/")
    name = PurePosixPath(address.removeprefix(f"{root}/"))
    return any(re.match(glob_translate(pattern), str(path)) for path in (name, *name.parents[:-1]))


def is_zarr_group(place: Folder) -> bool:
    return any(map(place.fingerprint, ("zarr.json", ".zgroup")))


def _fingerprint(folder: Folder, name: str) -> Fingerprint | None:
    """That of a file, or of a zarr group, which counts as one."""
    if (found := folder.fingerprint(name)) or not is_zarr_group(folder / name):
        return found
    members = (folder / name).fingerprints()
    digest = hashlib.sha256(json.dumps(members).encode()).hexdigest()
    return Fingerprint(sum(member.size for member in members.values()), digest)


def _files_at(place: Folder, options: ReadOptions) -> list[InputFile]:
    above, name = place.split()
    if fingerprint := _fingerprint(above, name):
        is_file = above.fingerprint(name) is not None
        form = options.format or _format(name, plain="csv") if is_file else "zarr"
        if form is None:
            raise DataError(f"{place} is not named as a Parquet, CSV or svmlight file: set format")
        return [InputFile(above, name, fingerprint, form)]
    root, pattern = split_pattern(place)
    plain = "csv" if any(suffix in pattern for suffix in _PLAIN) else None
    return [
        InputFile(root, name, fingerprint, form)
        for name, fingerprint in sorted(_matches(root, pattern).items())
        if _visible(name) and (form := options.format or _format(name, plain))
    ]


def _matches(root: Folder, pattern: str) -> dict[str, Fingerprint]:
    if not pattern:
        return root.fingerprints()
    if not root.is_local:
        found = root.fingerprints()
        return {name: found[name] for name in found if would_list(root / pattern, f"{root}/{name}")}
    found = {}
    # Unlike a listing of the root, this enters only the folders that the pattern names.
    for name in glob.iglob(pattern, root_dir=root.address, recursive=True):  # noqa: PTH207
        if fingerprint := root.fingerprint(name):
            found[name] = fingerprint
        else:
            found |= {f"{name}/{k}": v for k, v in (root / name).fingerprints().items()}
    return found


def _visible(name: str) -> bool:
    """Writers hide unfinished files and their own notes behind a dot or an underscore."""
    return not any(
        part.startswith((".", "_", "~$")) and "=" not in part for part in name.split("/")
    )


def _format(name: str, plain: str | None) -> str | None:
    path = PurePosixPath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in _CODECS else path).suffix
    return _FORMATS.get(suffix, plain if suffix in _PLAIN or path.suffix in _CODECS else None)

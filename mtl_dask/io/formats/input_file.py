"""A listed file, which is certain to be the same one when it has been read."""

import hashlib
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from mtl_dask.errors import DataError, MtlDaskError, StorageError, first_line
from mtl_dask.storage.folder import Fingerprint, Folder

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_DAMAGE = (pa.ArrowException, OSError, EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)


class FileChangedError(StorageError):
    """A file is no longer the one that was listed. Listing again will find the new one."""


@dataclass(frozen=True)
class InputFile:
    folder: Folder
    name: str
    fingerprint: Fingerprint
    format: str

    def __str__(self) -> str:
        return f"{self.folder.address.rstrip('/')}/{self.name}"

    @property
    def size(self) -> int:
        return self.fingerprint.size

    @property
    def codec(self) -> str | None:
        return CODECS.get(self.name[self.name.rfind(".") :].lower())

    @property
    def partition(self) -> dict[str, str | None]:
        """The Hive keys in the names of the folders directly above the file."""
        keys: dict[str, str | None] = {}
        for folder in reversed(str(self).split("/")[:-1]):
            key, equals, value = map(unquote, folder.partition("="))
            if not (key and equals):
                break
            keys = {key: None if value == NULL_PARTITION else value} | keys
        return keys

    def require_unchanged(self) -> None:
        if fingerprint_of(self.folder, self.name) != self.fingerprint:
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
        members = [name for name in archive.namelist() if is_visible(name) and name[-1] != "/"]
        if len(members) != 1:
            raise DataError(f"{self} holds {len(members)} files, not one: unpack it")
        return pa.PythonFile(archive.open(members[0]), "r")


def is_zarr_group(place: Folder) -> bool:
    return any(map(place.fingerprint, ("zarr.json", ".zgroup")))


def fingerprint_of(folder: Folder, name: str) -> Fingerprint | None:
    """That of a file, or of a zarr group, which counts as one."""
    if (found := folder.fingerprint(name)) or not is_zarr_group(folder / name):
        return found
    members = (folder / name).fingerprints()
    digest = hashlib.sha256(json.dumps(members).encode()).hexdigest()
    return Fingerprint(sum(member.size for member in members.values()), digest)


def is_visible(name: str) -> bool:
    """Writers hide unfinished files and their own notes behind a dot or an underscore."""
    return not any(
        part.startswith((".", "_", "~$")) and "=" not in part for part in name.split("/")
    )

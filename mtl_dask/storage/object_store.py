"""A folder's objects in S3, Google Cloud Storage or Azure, through obstore."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import obstore
import obstore.store
from fastcrc.crc32 import iscsi as crc32c
from obstore.exceptions import AlreadyExistsError, BaseError, UnknownConfigurationKeyError

from mtl_dask.errors import SettingsError, StorageError, first_line
from mtl_dask.storage.addresses import as_url
from mtl_dask.storage.backend import Bytes, Fill, Fingerprint
from mtl_dask.storage.options import client_arguments, redacted
from mtl_dask.storage.reading import CHECKSUM_BYTES

#: S3's limits for a multipart upload.
MOST_PARTS, SMALLEST_PART = 10_000, 5 * 2**20
#: The seconds before each attempt at a write that meets another one in progress.
CONFLICT_PAUSES = (0.0, 0.05, 0.2, 1.0, 4.0, 10.0)
_THREADS = 8
_OPTIONS_HELP = (
    "Storage options are obstore's, such as endpoint, region, access_key_id, secret_access_key "
    "and profile for S3, account_name with account_key or sas_key for Azure, service_account for "
    "Google, client_options: {timeout: 60s} and retry_config: {max_retries: 5, retry_timeout: 60s}"
)


class ObjectStoreBackend:
    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._address, self._options = address, options

    @cached_property
    def client(self) -> Any:
        url = as_url(self._address)
        with self._errors():
            try:
                return obstore.store.from_url(url, **client_arguments(url, self._options))
            except SettingsError:
                raise
            except (UnknownConfigurationKeyError, TypeError, ValueError, LookupError) as error:
                problem = redacted(first_line(error), self._options).rstrip(".")
                raise StorageError(
                    f"cannot use {self._address}: {problem}. {_OPTIONS_HELP}"
                ) from None

    @contextmanager
    def _errors(self, name: str = "") -> Iterator[None]:
        """Turn obstore's errors, which run to many lines, into the usual ones."""
        place = f"{self._address}/{name}" if name else self._address
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(2, "No such file or bucket", place) from error
        except AlreadyExistsError as error:
            raise FileExistsError(17, "File exists", place) from error
        except BaseError as error:
            problem = redacted(first_line(error), self._options)
            raise StorageError(f"cannot use {place}: {problem}") from None

    def view(self, name: str) -> memoryview:
        with self._errors(name):
            try:
                reply = obstore.get(self.client, name)
            except BaseError as error:
                # obstore does not ask again when the body of a refusal, such as a 404, is cut off.
                if "response body error" not in str(error):
                    raise
                reply = obstore.get(self.client, name)
            return memoryview(reply.bytes())

    def view_with_checksum(self, name: str) -> tuple[memoryview, int]:
        data = self.view(name)
        return data, crc32c(data[:-CHECKSUM_BYTES])

    def read_range(self, name: str, start: int, count: int) -> memoryview:
        with self._errors(name):
            return memoryview(obstore.get_range(self.client, name, start=start, length=count))

    def write(self, name: str, data: Bytes, *, replace: bool = True) -> None:
        for pause in CONFLICT_PAUSES:
            time.sleep(pause)
            try:
                self._put(name, data, len(data), "overwrite" if replace else "create")
                return
            except FileExistsError:
                # obstore says so for S3's 409 too, which means only that another write was
                # in progress. And a request whose answer was lost finds its own object.
                with suppress(FileNotFoundError):
                    if bytes(self.view(name)) == bytes(data):
                        return
                    if not replace:
                        raise
        raise StorageError(f"cannot write {self._address}/{name}: it keeps meeting other writes")

    def upload(self, name: str, path: Path) -> None:
        self._put(name, path, path.stat().st_size, "overwrite")

    def _put(self, name: str, content: Bytes | Path, size: int, mode: Any) -> None:
        part = max(SMALLEST_PART, -(-size // MOST_PARTS))
        with self._errors(name):
            obstore.put(self.client, name, content, mode=mode, chunk_size=part)

    @contextmanager
    def filling(self) -> Iterator[Fill]:
        def upload(folder: str, objects: Mapping[str, Bytes]) -> None:
            list(pool.map(self.write, [f"{folder}/{name}" for name in objects], objects.values()))

        with ThreadPoolExecutor(_THREADS) as pool:
            yield upload

    def fingerprint(self, name: str) -> Fingerprint | None:
        with suppress(FileNotFoundError), self._errors(name):
            return _fingerprint(obstore.head(self.client, name)) if name else None
        return None

    def fingerprints(self) -> dict[str, Fingerprint]:
        with self._errors():
            entries = obstore.list(self.client).collect()
            markers = self._folder_markers(entries)
        return {
            e["path"]: _fingerprint(e) for e in entries if e["size"] or e["path"] not in markers
        }

    def _folder_markers(self, entries: Any) -> set[str]:
        """The empty objects `name/` and `name_$folder$` that consoles and Hadoop write.

        obstore drops the slash, so only a listing by delimiter tells one from an empty file.
        """
        empty = {entry["path"] for entry in entries if not entry["size"]}
        if not empty:
            return empty
        markers = {name for name in empty if not name or name.endswith("_$folder$")}
        markers |= empty & {str(p) for e in entries for p in PurePosixPath(e["path"]).parents}

        def subfolders(parent: str) -> Sequence[str]:
            return obstore.list_with_delimiter(self.client, parent or None)["common_prefixes"]

        parents = {name.rpartition("/")[0] for name in empty - markers}
        with ThreadPoolExecutor(_THREADS) as pool:
            return markers.union(*pool.map(subfolders, parents))

    def children(self) -> set[str]:
        # A listing by delimiter would be shorter, but SeaweedFS shows emptied folders in those.
        return {name.partition("/")[0] for name in self.fingerprints()}

    def delete(self, *names: str) -> None:
        try:
            with self._errors():
                obstore.delete(self.client, list(names))
        except FileNotFoundError:
            # Unlike S3, Azure and Google refuse a missing name, and obstore stops at it.
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(self._delete_if_present, names))

    def _delete_if_present(self, name: str) -> None:
        with suppress(FileNotFoundError), self._errors(name):
            obstore.delete(self.client, name)

    def remove(self) -> None:
        self.delete(*self.fingerprints())


class RemoteFile(io.RawIOBase):
    """One request for each read: obstore's own reader lacks what pyarrow and zipfile call."""

    def __init__(self, backend: ObjectStoreBackend, name: str, size: int) -> None:
        self._backend, self._name, self._size, self._position = backend, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        data = self._backend.read_range(self._name, self._position, count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _fingerprint(entry: Mapping[str, Any]) -> Fingerprint:
    return Fingerprint(entry["size"], str(entry["e_tag"] or entry["last_modified"]).strip('"'))

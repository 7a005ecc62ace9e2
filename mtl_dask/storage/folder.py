"""A folder on disk or in an object store, with writes that are atomic and durable."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias
from urllib.parse import urlsplit

import obstore
import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from mtl_dask.errors import SettingsError, StorageError, first_line
from mtl_dask.storage.disk import PARTIAL, flush_path, mapped, publish, remove_path, staging

Location: TypeAlias = "str | os.PathLike[str] | Folder"
Bytes: TypeAlias = bytes | memoryview
#: Takes the name of a new folder, and its objects.
Fill: TypeAlias = Callable[[str, Mapping[str, Bytes]], None]


class Fingerprint(NamedTuple):
    """Changes whenever an object does."""

    size: int
    #: The modification time on disk, or the ETag in an object store.
    version: str


@dataclass(frozen=True)
class Folder:
    """`address` is an absolute path or a URL. `options` may hold secrets, so are never shown."""

    address: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, location: Location, options: Mapping[str, Any] | None = None) -> "Folder":
        if isinstance(location, Folder):
            return location
        address = os.fspath(location).removeprefix("file://")
        if "://" not in address:
            return cls(str(Path(address).expanduser().resolve()))
        # A secret key may hold a slash, which would end the host before its "@".
        host = urlsplit(address).netloc
        signed = re.search(r"\?[\w-]+=", address)
        if "@" in host or (":" in host and "@" in address) or signed:
            raise SettingsError("give credentials in the environment or as storage options")
        return cls(address.rstrip("/"), options or {})

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> Self:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def __reduce__(self) -> tuple[type, tuple[str, Mapping[str, Any]]]:
        return type(self), (self.address, self.options)

    @property
    def is_local(self) -> bool:
        return "://" not in self.address

    def split(self) -> tuple[Self, str]:
        """The folder above, and the name in it. A bucket has an empty name."""
        above, _, name = self.address.rpartition("/")
        if above.endswith(":/"):
            return self, ""
        return replace(self, address=above or "/"), name

    @cached_property
    def store(self) -> Any:
        """The obstore client of a folder that is not local."""
        with self._errors():
            return obstore.store.from_url(self.address, **self.options)

    @contextmanager
    def _errors(self, name: str = "") -> Iterator[None]:
        """Turn obstore's errors, which run to many lines, into the usual ones."""
        place = str(self / name if name else self)
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(2, "No such file or bucket", place) from error
        except AlreadyExistsError as error:
            raise FileExistsError(17, "File exists", place) from error
        except BaseError as error:
            problem = _redacted(first_line(error), self.options)
            raise StorageError(f"cannot use {place}: {problem}") from None

    def read(self, name: str) -> bytes:
        """An object's bytes, or FileNotFoundError."""
        if self.is_local:
            return Path(self.address, name).read_bytes()
        with self._errors(name):
            return bytes(obstore.get(self.store, name).bytes())

    def view(self, name: str) -> memoryview:
        """`read` without the copy, for an object that is never edited in place."""
        if not self.is_local:
            with self._errors(name):
                return memoryview(obstore.get(self.store, name).bytes())
        return mapped(Path(self.address, name))

    def open(self, name: str, size: int) -> io.RawIOBase:
        """A seekable reader of a remote object whose size is known."""
        return _RemoteFile(self, name, size)

    def write(self, name: str, data: Bytes, *, replace: bool = True) -> None:
        """Write an object whole or not at all. Unless replacing, FileExistsError if it exists."""
        if not self.is_local:
            try:
                with self._errors(name):
                    obstore.put(self.store, name, data, mode="overwrite" if replace else "create")
            except FileExistsError:
                # A request whose answer was lost is made again, and then finds its own object.
                if self.read(name) != bytes(data):
                    raise
            return
        path = Path(self.address, name)
        with staging(path) as staged:
            staged.write_bytes(data)
            publish(staged, path, replace=replace)

    def upload(self, name: str, path: Path) -> None:
        """Copy a local file of any size to a remote object, whole or not at all."""
        with self._errors(name):
            obstore.put(self.store, name, path)

    @contextmanager
    def filling(self) -> Iterator[Fill]:
        """A function that writes new folders which nothing refers to yet, so not atomically.

        All of them are durable on leaving. Until then, the caller need not wait for the disk.
        """
        flushes = []

        def upload(folder: str, objects: Mapping[str, Bytes]) -> None:
            list(pool.map(self.write, [f"{folder}/{name}" for name in objects], objects.values()))

        def save(folder: str, objects: Mapping[str, Bytes]) -> None:
            root = Path(self.address, folder)
            for name, data in objects.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
            flushes.append(pool.submit(flush_path, root, deep=True))
            parents.add(root.parent)

        parents: set[Path] = set()
        with ThreadPoolExecutor(8) as pool:
            yield save if self.is_local else upload
        for flush in flushes:
            flush.result()
        for parent in parents:
            flush_path(parent)

    def fingerprint(self, name: str) -> Fingerprint | None:
        """That of an object, or None where there is none."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                path = Path(self.address, name)
                return _local_fingerprint(path) if path.is_file() else None
            with self._errors(name):
                return _remote_fingerprint(obstore.head(self.store, name)) if name else None
        return None

    def fingerprints(self) -> dict[str, Fingerprint]:
        """The objects below this folder, at any depth, sorted. Never cached."""
        found = {}
        if self.is_local:
            for folder, _, names in os.walk(self.address, onerror=_unless_gone, followlinks=True):
                for path in (Path(folder, name) for name in names if not name.endswith(PARTIAL)):
                    with suppress(FileNotFoundError):
                        found[path.relative_to(self.address).as_posix()] = _local_fingerprint(path)
        else:
            with self._errors():
                entries = obstore.list(self.store).collect()
            found = {entry["path"]: _remote_fingerprint(entry) for entry in entries}
        return dict(sorted(found.items()))

    def names(self) -> list[str]:
        return list(self.fingerprints())

    def children(self) -> list[str]:
        """The objects and folders directly inside this one, sorted."""
        if self.is_local:
            path = Path(self.address)
            names = [child.name for child in path.iterdir()] if path.is_dir() else []
            return sorted(name for name in names if not name.endswith(PARTIAL))
        # A listing by delimiter would be shorter, but SeaweedFS shows emptied folders in those.
        return sorted({name.partition("/")[0] for name in self.names()})

    def delete(self, *names: str) -> None:
        """Delete objects if they exist, and the folders inside this one that are left empty."""
        if not self.is_local:
            with self._errors():
                obstore.delete(self.store, list(names))
            return
        for name in names:
            Path(self.address, name).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in Path(name).parents[:-1]:
                    Path(self.address, folder).rmdir()

    def remove(self) -> None:
        """Delete this folder and all that is in it."""
        if self.is_local:
            remove_path(Path(self.address))
        else:
            self.delete(*self.names())

    def zarr_store(self, *, read_only: bool = True) -> Any:
        import zarr.storage

        if self.is_local:
            return zarr.storage.LocalStore(self.address, read_only=read_only)
        return zarr.storage.ObjectStore(self.store, read_only=read_only)


class _RemoteFile(io.RawIOBase):
    """One request for each read: obstore's own reader lacks what pyarrow and zipfile call."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._position = folder, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, count = self._position, min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        with self._folder._errors(self._name):
            data = obstore.get_range(self._folder.store, self._name, start=start, length=count)
        buffer[: len(data)] = memoryview(data)
        self._position += len(data)
        return len(data)


def _redacted(text: str, options: Mapping[str, Any]) -> str:
    """obstore quotes a value that it cannot use, and any but a plain address may be a secret."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            text = _redacted(text, value)
        elif isinstance(value, str) and value and (name != "endpoint" or "@" in value):
            text = text.replace(value, f"<{name}>")
    return text


def _local_fingerprint(path: Path) -> Fingerprint:
    status = path.stat()
    return Fingerprint(status.st_size, str(status.st_mtime_ns))


def _remote_fingerprint(entry: Mapping[str, Any]) -> Fingerprint:
    return Fingerprint(entry["size"], str(entry["e_tag"] or entry["last_modified"]).strip('"'))


def _unless_gone(error: OSError) -> None:
    # os.walk would pass over a folder that it may not read, and its rows would go missing.
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error

"""A folder's objects as files, on a disk or a shared file system."""

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from mtl_dask.storage.backend import Bytes, Fill, Fingerprint
from mtl_dask.storage.disk import PARTIAL, flush_path, publish, remove_path, staging
from mtl_dask.storage.reading import read_file, read_with_checksum

#: What NFS renames a file to if it is deleted while open.
_DELETED_ON_NFS = re.compile(r"\.nfs[0-9a-fA-F]+")


@dataclass(frozen=True)
class LocalBackend:
    root: Path

    def view(self, name: str) -> memoryview:
        return read_file(self.root / name)

    def view_with_checksum(self, name: str) -> tuple[memoryview, int]:
        return read_with_checksum(self.root / name)

    def write(self, name: str, data: Bytes, *, replace: bool = True) -> None:
        with staging(path := self.root / name) as staged:
            staged.write_bytes(data)
            publish(staged, path, replace=replace)

    @contextmanager
    def filling(self) -> Iterator[Fill]:
        flushes = []
        parents: set[Path] = set()

        def save(folder: str, objects: Mapping[str, Bytes]) -> None:
            root = self.root / folder
            for name, data in objects.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
            flushes.append(pool.submit(flush_path, root, deep=True))
            parents.add(root.parent)

        with ThreadPoolExecutor(8) as pool:
            yield save
        for flush in flushes:
            flush.result()
        for parent in parents:
            flush_path(parent)

    def fingerprint(self, name: str) -> Fingerprint | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if S_ISREG((status := os.stat(f"{self.root}/{name}")).st_mode):  # noqa: PTH116
                return _fingerprint(status)
        return None

    def fingerprints(self) -> dict[str, Fingerprint]:
        found = {}
        for folder, _, names in os.walk(self.root, onerror=_unless_gone, followlinks=True):
            # As text, since a Path for each file would cost more than the system's calls.
            above = "".join(f"{part}/" for part in Path(folder).relative_to(self.root).parts)
            for name in filter(_is_object, names):
                with suppress(FileNotFoundError):
                    found[above + name] = _fingerprint(os.stat(f"{folder}/{name}"))  # noqa: PTH116
        return found

    def children(self) -> set[str]:
        paths = self.root.iterdir() if self.root.is_dir() else ()
        return {path.name for path in paths if _is_object(path.name)}

    def delete(self, *names: str) -> None:
        for name in names:
            (self.root / name).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in Path(name).parents[:-1]:
                    (self.root / folder).rmdir()

    def remove(self) -> None:
        remove_path(self.root)


def _is_object(name: str) -> bool:
    return not name.endswith(PARTIAL) and not _DELETED_ON_NFS.fullmatch(name)


def _fingerprint(status: os.stat_result) -> Fingerprint:
    return Fingerprint(status.st_size, str(status.st_mtime_ns))


def _unless_gone(error: OSError) -> None:
    # os.walk would pass over a folder that it may not read, and its rows would go missing.
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error

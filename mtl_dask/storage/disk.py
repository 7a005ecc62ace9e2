"""Local files and folders that reach the disk before they get their names."""

import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

#: Ends the name of a local file that is still being written.
PARTIAL = ".partial"
#: On Linux the file is read within the call, which holds no GIL, rather than page by page later.
_READ_AT_ONCE: dict[str, Any] = (
    {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE, "prot": mmap.PROT_READ}
    if sys.platform == "linux"
    else {"access": mmap.ACCESS_READ}
)


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A hidden path beside another at which to build its content. What is left there is removed."""
    _make_folder(path.parent)
    staged = path.with_name(f".{uuid4().hex}{PARTIAL}")
    try:
        yield staged
    finally:
        remove_path(staged)


def publish(staged: Path, path: Path, *, replace: bool = True) -> None:
    """Put a finished file or folder in place, once its bytes are on the disk."""
    flush_path(staged, deep=True)
    if not replace:
        os.link(staged, path)
    elif path.is_dir() and staged.is_dir():
        with staging(path) as old:
            path.rename(old)
            staged.rename(path)
    else:
        staged.replace(path)
    flush_path(path.parent)


def mapped(path: Path) -> memoryview:
    """The bytes of a file that is never edited in place, with no copy."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, **_READ_AT_ONCE))


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        flush_path(path.parent)


def remove_path(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def flush_path(path: Path, *, deep: bool = False) -> None:
    for member in [*(path.rglob("*") if deep else ()), path]:
        descriptor = os.open(member, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Local files and folders that reach the disk before they get their names."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from mtl_dask.errors import StorageError

#: Ends the name of a local file that is still being written.
PARTIAL = ".partial"
#: How file systems say that they lack an operation.
UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A hidden path beside another at which to build its content. What is left there is removed."""
    _make_folder(path.parent)
    staged = path.with_name(f".{uuid4().hex}{PARTIAL}")
    try:
        yield staged
    finally:
        remove_path(staged)


def remove_abandoned(folder: Path) -> None:
    """Remove what killed processes were staging here."""
    for staged in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
        # It may be another user's, or vanish meanwhile.
        with suppress(OSError):
            touched = max(path.stat().st_mtime for path in (staged, *staged.rglob("*")))
            if time.time() - touched > _ABANDONED_SECONDS:
                remove_path(staged)


def publish(staged: Path, path: Path, *, replace: bool = True) -> None:
    """Put a finished file or folder in place, once its bytes are on the disk."""
    flush_path(staged, deep=True)
    if not replace:
        _link(staged, path)
    elif path.is_dir() and staged.is_dir():
        with staging(path) as old:
            try:
                _give_name(os.replace, path, old)
                _give_name(os.replace, staged, path)
            finally:
                if not path.exists():
                    old.rename(path)
    else:
        _give_name(os.replace, staged, path)
    flush_path(path.parent)


def _link(staged: Path, path: Path) -> None:
    try:
        _give_name(os.link, staged, path)
    except OSError as error:
        if error.errno not in {errno.EPERM, *UNSUPPORTED}:
            raise
        raise StorageError(
            f"the file system of {path.parent} has no hard links, which a safe commit needs: "
            "use a local disk, NFS, or an object store by its URL"
        ) from error


def _give_name(operation: Callable[[Path, Path], None], source: Path, target: Path) -> None:
    """NFS repeats a request whose answer was lost, and then reports that the repeat failed."""
    status = source.stat()
    try:
        operation(source, target)
    except OSError:
        if not (target.exists() and os.path.samestat(status, target.stat())):
            raise


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        flush_path(path.parent)


def remove_path(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def flush_path(path: Path, *, deep: bool = False) -> None:
    for member in [*(path.rglob("*") if deep else ()), path]:
        descriptor = os.open(member, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # SMB and some FUSE file systems cannot flush a folder.
            if error.errno not in {errno.EINVAL, *UNSUPPORTED} or not member.is_dir():
                raise
        finally:
            os.close(descriptor)

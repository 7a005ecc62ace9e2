"""One run at a time in a work directory, by a lock that a crash cannot leave stuck.

The lock saves work. The store and the registry stay whole without it.
"""

import errno
import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from mtl_dask.errors import LockedError, StorageError
from mtl_dask.pipeline.registry.workdir import write_document
from mtl_dask.storage.disk import UNSUPPORTED
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import read_document

#: How long a lease in an object store outlasts a holder on another machine.
LEASE_SECONDS = 60.0

#: Raises if the lock has passed to another run.
Confirm = Callable[[], None]


def locked(workdir: Folder) -> AbstractContextManager[Confirm]:
    return _file_lock(workdir) if workdir.is_local else _lease(workdir)


@contextmanager
def _file_lock(workdir: Folder) -> Iterator[Confirm]:
    with Path(workdir.address, "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockedError(f"another run is at work in {workdir}") from None
        except OSError as error:
            if error.errno not in {errno.ENOLCK, *UNSUPPORTED}:
                raise
            raise StorageError(
                f"the file system of {workdir} has no file locks: mount it with them (Lustre's "
                "option is flock), or keep the work directory on a local disk or an object store"
            ) from error
        yield lambda: None


@contextmanager
def _lease(workdir: Folder) -> Iterator[Confirm]:
    """Leases are numbered and created once, and the highest number holds the lock."""
    folder, taken = workdir / "leases", LockedError(f"another run is at work in {workdir}")
    earlier = folder.children()
    name = f"{int(earlier[-1].partition('.')[0]) + 1 if earlier else 1:010}.json"

    def write(seconds: float, replace: bool = True) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "pid_scope": _pid_scope()}
        lease = holder | {"expires": time.time() + seconds}
        write_document(folder, name, "lease", lease, replace=replace)

    def confirm() -> None:
        if folder.children()[-1] != name:
            raise taken

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            # One failed request does no harm, and `confirm` tells if many did.
            with suppress(OSError):
                write(LEASE_SECONDS)

    try:
        if earlier and _is_live(folder, earlier[-1]):
            raise taken
        write(LEASE_SECONDS, replace=False)
    except (FileExistsError, FileNotFoundError):
        raise taken from None
    done, renewing = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        confirm()
        if earlier:
            folder.delete(*earlier)
        yield confirm
    finally:
        done.set()
        renewing.join()
        with suppress(OSError):
            write(-time.time())


def _is_live(folder: Folder, name: str) -> bool:
    lease = read_document(folder, name)
    scope = _pid_scope()
    died = scope and lease.get("pid_scope") == scope and not psutil.pid_exists(lease["pid"])
    return bool(lease["expires"] > time.time()) and not died


def _pid_scope() -> str | None:
    """Equal for processes that see each other's ids. Containers can share a host name and not."""
    if sys.platform != "linux":
        return f"{socket.gethostname()} {psutil.boot_time()}"
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None

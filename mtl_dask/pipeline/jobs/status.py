"""A run as others see it through the work directory: its heartbeat, its log, and a way to stop it.

Only the run writes `job.json` and `log.txt`, and only others write `cancel`.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from mtl_dask.cluster.watching import watching
from mtl_dask.core import progress
from mtl_dask.errors import MtlDaskError, one_line
from mtl_dask.pipeline.registry.record import Outcome, Record, now
from mtl_dask.pipeline.registry.workdir import Workdir, write_document
from mtl_dask.storage.model_files import read_document

BEAT_SECONDS = 2.0
#: A run that has been silent for this long is dead. It allows for clocks that differ a little.
SILENCE_SECONDS = 60.0
RUNNING, CANCELLED = "running", "cancelled"
_JOB, _LOG, _CANCEL = "job.json", "log.txt", "cancel"


class CancelledError(MtlDaskError):
    """Someone asked for the run to stop."""


@dataclass(frozen=True)
class Status:
    id: str
    #: Running, cancelled, an outcome, or unknown for a run that keeps no heartbeat.
    state: str
    #: What it is doing, or why it ended as it did.
    detail: str
    host: str | None
    pid: int | None
    record: Record | None

    @property
    def exit_code(self) -> int:
        return Outcome(self.state).exit_code if self.state in set(Outcome) else 1


@dataclass(frozen=True)
class Job:
    workdir: Workdir
    id: str

    def status(self) -> Status:
        try:
            job = read_document(self.workdir.runs / self.id, _JOB)
        except FileNotFoundError:
            job = {}
        # Read second, because a run writes its outcome before it says that it has ended.
        record = self.workdir.read_record(self.id)
        return Status(self.id, *_state(job, record), job.get("host"), job.get("pid"), record)

    def log(self) -> str:
        try:
            return (self.workdir.runs / self.id).read(_LOG).decode()
        except FileNotFoundError:
            return ""

    def cancel(self) -> None:
        (self.workdir.runs / self.id).write(_CANCEL, b"")

    def is_cancelled(self) -> bool:
        return (self.workdir.runs / self.id).fingerprint(_CANCEL) is not None

    def beat(self, detail: str = "", state: str = RUNNING) -> None:
        where = {"host": socket.gethostname(), "pid": os.getpid()}
        fields = where | {"state": state, "detail": detail, "heartbeat": now()}
        write_document(self.workdir.runs / self.id, _JOB, "job", fields)

    def end(self, error: BaseException) -> None:
        state = CANCELLED if isinstance(error, CancelledError) else Outcome.FAILED
        with suppress(OSError):
            self.beat(one_line(error), state)


class Tracker(logging.Handler):
    """Keeps a job's heartbeat and log while it runs in this process."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._doing, self._ended = job, "", False
        self._lines: list[str] = []
        self._saved, self._saving = 0, threading.Lock()

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Raises `CancelledError` in the block when someone cancels the job."""
        logger = logging.getLogger("mtl_dask")
        self._job.beat()
        logger.addHandler(self)
        try:
            with watching(self._look, BEAT_SECONDS):
                yield
        except BaseException as error:
            self._note("error", one_line(error))
            self._finish()
            self._job.end(error)
            raise
        else:
            self._finish()
            with suppress(OSError):
                self._job.beat(state="ended")
        finally:
            logger.removeHandler(self)

    @contextmanager
    def listen(self, description: str, total: int) -> Iterator[progress.Advance]:
        """For a run that has no terminal to show its progress on."""
        done = 0

        def advance(steps: int) -> None:
            nonlocal done
            done += steps
            self._doing = f"{description}: {min(done, total):,} of {total:,}"

        advance(0)
        yield advance
        self._doing = ""

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.levelname.lower(), self.format(record))

    def _note(self, level: str, message: str) -> None:
        self._lines.append(f"{now()} {level}: {message}\n")

    def _look(self) -> None:
        # Storage that fails for a while is no reason to stop the run.
        with self._saving, suppress(OSError):
            if not self._ended:
                self._job.beat(self._doing)
                self._save_log()
                if self._job.is_cancelled():
                    raise CancelledError("the run was cancelled")

    def _finish(self) -> None:
        with self._saving, suppress(OSError):
            self._ended = True
            self._save_log()

    def _save_log(self) -> None:
        # An object store cannot append, and a run's log is short.
        if (count := len(self._lines)) > self._saved:
            text = "".join(self._lines[:count]).encode(errors="backslashreplace")
            (self._job.workdir.runs / self._job.id).write(_LOG, text)
            self._saved = count


def follow(job: Job) -> Iterator[str]:
    """The log so far, and then what is added to it until the run is over."""
    shown = 0
    while True:
        running, text = job.status().state == RUNNING, job.log()
        yield text[shown:]
        shown = len(text)
        if not running:
            return
        time.sleep(BEAT_SECONDS / 4)


def _state(job: dict[str, Any], record: Record | None) -> tuple[str, str]:
    state = job.get("state")
    if state in (CANCELLED, Outcome.FAILED) or (state == RUNNING and _is_recent(job["heartbeat"])):
        return str(state), job["detail"]
    if record and record.outcome:
        return str(record.outcome), record.reason
    if job:
        silence = f"no sign of life since {job['heartbeat']}"
        return str(Outcome.FAILED), f"{silence}: its process on {job['host']} was killed or cut off"
    return "unknown", "it keeps no heartbeat, and has recorded no outcome"


def _is_recent(heartbeat: str) -> bool:
    return (datetime.now(UTC) - datetime.fromisoformat(heartbeat)).total_seconds() < SILENCE_SECONDS

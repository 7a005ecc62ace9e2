"""What a run did."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any
from uuid import uuid4


class Outcome(StrEnum):
    #: A pipeline without a work directory wrote its model.
    SAVED = "saved"
    PROMOTED = "promoted"
    UNCHANGED = "unchanged"
    #: The new version passed the gate, but the champion is pinned.
    PINNED = "pinned"
    REJECTED = "rejected"
    LOCKED = "locked"
    FAILED = "failed"

    @property
    def exit_code(self) -> int:
        # 2 is taken: it stands for a wrong command line.
        return {"failed": 1, "rejected": 3, "locked": 4}.get(self, 0)


def new_run_id() -> str:
    """Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid4().hex[:6]}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Record:
    id: str
    pipeline: str
    as_of: str | None = None
    started: str = field(default_factory=now)
    finished: str | None = None
    #: None while it runs, and ever after if it is killed.
    outcome: Outcome | None = None
    reason: str = ""
    #: The version that it added, and the champion when it ended.
    version: int | None = None
    champion: int | None = None
    stale: bool = False
    #: For each version that had served: its figures on the rows that were new to this run.
    realised: list[dict[str, Any]] = field(default_factory=list)
    #: How realised accuracy has decayed, if it has.
    decay: str = ""
    #: The addresses of the files that were added, replaced, dropped or left unfinished.
    files: dict[str, list[str]] = field(default_factory=dict)
    rows: int = 0
    tasks: int = 0
    #: How many of the rows were read for their moments, and not taken from the cache.
    rows_accumulated: int = 0
    held_out_rows: int = 0
    #: The times of those rows, if they are the latest and not random ones.
    held_out_period: str = ""
    #: Each model's metrics on the held-out rows.
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    search: dict[str, Any] | None = None
    gate: list[dict[str, Any]] = field(default_factory=list)
    #: The population stability index of each feature that drifted.
    drift: dict[str, float] = field(default_factory=dict)
    scoring: dict[str, Any] | None = None
    report: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - start, 3)

    @property
    def size(self) -> str:
        return f"{self.rows:,} rows and {self.tasks:,} tasks"

"""What a run did."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from uuid import uuid4

FORMAT, VERSION = "mtl-dask run", 1


class Outcome(StrEnum):
    PROMOTED = "promoted"
    FAILED = "failed"

    @property
    def exit_code(self) -> int:
        return {"failed": 1}.get(self, 0)


def new_run_id() -> str:
    """Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid4().hex[:6]}"


@dataclass
class Record:
    id: str
    pipeline: str
    outcome: Outcome | None = None
    rows: int = 0
    tasks: int = 0
    held_out_rows: int = 0
    #: Each model's metrics on the held-out rows.
    scores: dict[str, dict[str, float]] = field(default_factory=dict)

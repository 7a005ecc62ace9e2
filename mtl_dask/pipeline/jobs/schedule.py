"""Fire on a cron expression: never two at once, and once for any number of missed times."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim

from mtl_dask.pipeline.config.spec import Schedule
from mtl_dask.pipeline.registry.workdir import Workdir, write_document
from mtl_dask.storage.model_files import read_document

log = logging.getLogger(__name__)

_STATE = "schedule.json"
#: A long sleep would overrun on a machine that is suspended, or whose clock is set.
_NAP_SECONDS = 30


def next_time(schedule: Schedule, after: datetime) -> datetime:
    # In an hour that the clock repeats, cronsim begins with times from its first pass.
    times = CronSim(schedule.cron, after.astimezone(ZoneInfo(schedule.timezone)))
    return next(upcoming for upcoming in times if upcoming.timestamp() > after.timestamp())


def fire_if_due(
    schedule: Schedule, workdir: Workdir, fire: Callable[[], object], now: datetime
) -> datetime:
    """Fire if a time has passed since the last firing began. Returns the next time after `now`."""
    try:
        served = datetime.fromisoformat(read_document(workdir.folder, _STATE)["served"])
    except FileNotFoundError:
        served = None
    # As timestamps, since an hour that a clock repeats compares as one in its own zone.
    due = served is not None and next_time(schedule, served).timestamp() <= now.timestamp()
    if due:
        fire()
    # Written afterwards, so that a firing which is cut short is made again.
    if due or served is None:
        write_document(workdir.folder, _STATE, "schedule", {"served": now.isoformat()})
    return next_time(schedule, now)


def serve(schedule: Schedule, workdir: Workdir, fire: Callable[[], object]) -> None:
    while True:
        try:
            upcoming = fire_if_due(schedule, workdir, fire, datetime.now(UTC))
        except OSError as error:
            log.warning("%s: trying again in %s seconds", error, _NAP_SECONDS)
            time.sleep(_NAP_SECONDS)
            continue
        log.info("The next run is at %s", upcoming)
        while (left := upcoming.timestamp() - time.time()) > 0:
            time.sleep(min(left, _NAP_SECONDS))

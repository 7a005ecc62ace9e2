"""Delete the segments that no reader or writer can still need."""

import time
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta

from mtl_dask.io.store.manifest import commit, manifest_name, manifest_numbers, read_manifest
from mtl_dask.storage.folder import Folder

GRACE = timedelta(days=1)


def prune(store: Folder, grace: timedelta = GRACE, spare: Collection[str] = ()) -> list[str]:
    """Delete the segments that have been out of use for longer than `grace`. Returns their ids.

    Readers have that long to finish. An ingest that takes longer fails, and damages nothing.
    """
    horizon = time.time() - grace.total_seconds()
    # Once the horizon is committed, no ingest that began before it can commit its segments.
    while True:
        if not (latest := read_manifest(store)).number:
            return []
        following = replace(latest, number=latest.number + 1, committed=time.time())
        if commit(store, replace(following, horizon=max(horizon, latest.horizon))):
            break
    used = {*spare, *(segment.id for segment in latest.segments)}
    numbers = [number for number in manifest_numbers(store) if number <= latest.number]
    while numbers:
        manifest = read_manifest(store, numbers.pop())
        used.update(segment.id for segment in manifest.segments)
        if manifest.committed < horizon:
            break
    for number in numbers:
        # Emptied, not deleted, so that a slow writer can never take the number again.
        store.write(manifest_name(number), b"")
    names = [name for name in (store / "segments").children() if name[0].isdigit()]
    unused = [name for name in names if name not in used and _began(name) < horizon]
    for name in unused:
        (store / "segments" / name).remove()
    return unused


def _began(segment_id: str) -> float:
    return int(segment_id.partition("-")[0]) / 1e6

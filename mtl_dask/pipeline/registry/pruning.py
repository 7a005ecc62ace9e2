"""Free the space of old versions, segments, run records and realised accuracy."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from mtl_dask.io import store
from mtl_dask.pipeline.registry.history import History
from mtl_dask.pipeline.registry.lock import locked
from mtl_dask.pipeline.registry.versions import Registry
from mtl_dask.pipeline.registry.workdir import Workdir


class Pruned(NamedTuple):
    versions: list[int]
    segments: int
    runs: int
    history: int


def prune(workdir: Workdir, keep: int, grace: timedelta, history: timedelta) -> Pruned:
    """What a version that stays was fitted on stays too, as does the record of its run."""
    registry = Registry(workdir.registry)
    with locked(workdir.folder):
        versions = registry.prune(keep)
        kept = [registry.lineage(version) for version in registry.versions().values()]
        used = {segment for lineage in kept for segment in lineage["segments"]}
        segments = store.prune(workdir.store, grace, used)
        oldest = datetime.now(UTC) - history
        entries = History(workdir.history).prune(oldest.isoformat())
        # The id of a run begins with its time.
        before, own = f"{oldest:%Y%m%d-%H%M%S}", {k["run"] for k in kept}
        runs = [run for run in workdir.runs.children() if run < before and run not in own]
        for run in runs:
            (workdir.runs / run).remove()
    return Pruned(versions, len(segments), len(runs), entries)

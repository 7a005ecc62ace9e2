"""Freeze the list of a pipeline's files, and make the store match it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mtl_dask.errors import SettingsError
from mtl_dask.io.files import FileChangedError, FileSource, InputFile, list_files, open_files
from mtl_dask.io.formats.delta import DeltaFile, table_versions
from mtl_dask.io.formats.times import with_times
from mtl_dask.io.store import Manifest, is_store, pending_files, read_manifest, update_store
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.storage.folder import Folder

log = logging.getLogger(__name__)

ATTEMPTS = 3
#: A Parquet file that has lacked its footer for longer than this is damaged, not unfinished.
WRITING_SECONDS = 3600


@dataclass(frozen=True)
class Intake:
    store: Folder
    manifest: Manifest
    files: Sequence[InputFile] = ()
    changes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tables(self) -> dict[str, int]:
        """The version of each Delta table that was read, by its address."""
        return table_versions(self.files)


def given_store(pipeline: Pipeline) -> Intake | None:
    """A source that is a store already is read where it is."""
    first, *others = (inputs.folder(pipeline, place) for place in pipeline.data.source)
    if others or not is_store(first):
        return None
    manifest = read_manifest(first)
    if pipeline.data.time not in (None, manifest.time):
        raise SettingsError(f"{first} was not ingested with --time {pipeline.data.time}")
    return Intake(first, manifest)


def open_in_place(pipeline: Pipeline) -> FileSource:
    """The pipeline's files, read where they are."""
    options = inputs.read_options(pipeline)
    files = open_files(pipeline.data.source, inputs.roles(pipeline), options)
    return with_times(files, pipeline.data.time, options) if pipeline.data.time else files


def pending(pipeline: Pipeline, manifest: Manifest, files: Sequence[InputFile]) -> list[InputFile]:
    roles, options = inputs.roles(pipeline), inputs.read_options(pipeline)
    return pending_files(manifest, files, roles, options, pipeline.data.time)


def take_in(pipeline: Pipeline, store: Folder) -> Intake:
    """If a file changes under the ingest, nothing is committed, and it starts again."""
    for _ in range(ATTEMPTS - 1):
        try:
            return given_store(pipeline) or _take_in(pipeline, store)
        except FileChangedError as error:
            log.info("%s: listing the files again", error)
    return _take_in(pipeline, store)


def _take_in(pipeline: Pipeline, store: Folder) -> Intake:
    roles, options = inputs.roles(pipeline), inputs.read_options(pipeline)
    files, stored = list_files(pipeline.data.source, options), read_manifest(store)
    unfinished = _unfinished(pending(pipeline, stored, files), pipeline.data.settle_seconds)
    for address in unfinished:
        log.warning("%s is still being written, and is left for the next run", address)
    # What the store has of such a file stands until the new one is whole.
    files = [
        replace(file, fingerprint=stored.files[str(file)].fingerprint)
        if str(file) in unfinished
        else file
        for file in files
        if str(file) not in unfinished or str(file) in stored.files
    ]
    update = update_store(store, files, roles, options, time=pipeline.data.time, mirror=True)
    changes = {name: list(getattr(update, name)) for name in ("added", "replaced", "dropped")}
    if any(changes.values()):
        log.info("Files: %s added, %s replaced, %s dropped", *map(len, changes.values()))
    fresh = (update.manifest.files[address] for address in update.added + update.replaced)
    if set_aside := sum(file.set_aside for file in fresh):
        log.info("Set aside %s rows without a task or a target", f"{set_aside:,}")
    return Intake(store, update.manifest, files, changes | {"unfinished": unfinished})


def _unfinished(files: Sequence[InputFile], settle: float) -> list[str]:
    """An object store shows only whole objects, but a disk shows files as they grow."""
    local = [file for file in files if file.folder.is_local and file.format != "zarr"]
    # A table's log names only files that are whole.
    local = [file for file in local if not isinstance(file, DeltaFile)]
    ages = {file: time.time() - int(file.fingerprint.version) / 1e9 for file in local}
    time.sleep(min(settle, max([0, *(settle - age for age in ages.values())])))
    return [
        str(file)
        for file, age in ages.items()
        if file.folder.fingerprint(file.name) not in (file.fingerprint, None)
        or (age < WRITING_SECONDS and _lacks_its_end(file))
    ]


def _lacks_its_end(file: InputFile) -> bool:
    if file.format != "parquet":
        return file.size == 0
    if file.size < 8:
        return True
    with file.open() as raw:
        return bool(raw.read_at(4, 0) == b"PAR1" and raw.read_at(4, file.size - 4) != b"PAR1")

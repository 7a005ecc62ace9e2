"""Bring a store up to date with a list of files, in one commit."""

import hashlib
import json
import time as clock
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from uuid import uuid4

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Roles, Schema
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import chained
from mtl_dask.errors import DataError, SettingsError, StorageError
from mtl_dask.io.formats.delta import superseded
from mtl_dask.io.formats.input_file import InputFile
from mtl_dask.io.formats.options import DEFAULTS, ReadOptions
from mtl_dask.io.formats.readers import group_source, read_files
from mtl_dask.io.formats.source import FileSource
from mtl_dask.io.formats.times import with_times
from mtl_dask.io.formats.widening import with_text_settings
from mtl_dask.io.store.manifest import (
    Layout,
    Manifest,
    StoredFile,
    commit,
    create_store,
    is_store,
    read_manifest,
    table_layout,
)
from mtl_dask.io.store.reading import store_source
from mtl_dask.io.store.segment import Segment
from mtl_dask.io.store.writing import write_segment
from mtl_dask.storage.folder import Folder


@dataclass(frozen=True)
class Update:
    """What an ingest did, as the addresses of files."""

    manifest: Manifest
    added: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


def pending_files(
    manifest: Manifest,
    files: Sequence[InputFile],
    roles: Roles,
    options: ReadOptions = DEFAULTS,
    time: str | None = None,
) -> list[InputFile]:
    """The files that an ingest would read: new, changed, or last read with other settings."""
    settings = _digest(roles, options, time)
    stored = {address: _identity(file) for address, file in manifest.files.items()}
    return [file for file in files if stored.get(str(file)) != (file.fingerprint, settings)]


def update_store(
    store: Folder,
    files: Sequence[InputFile],
    roles: Roles,
    options: ReadOptions = DEFAULTS,
    *,
    time: str | None = None,
    mirror: bool = False,
) -> Update:
    """Add the new files and replace the changed ones. With `mirror`, drop those not listed.

    Either all of it happens or none does. Other writers may be at work meanwhile.
    """
    # Asked again at the end, because another writer may have just created the store.
    if not is_store(store) and (store.children() or store.is_file()) and not is_store(store):
        raise StorageError(f"{store} holds something that is not a store")
    began, base = clock.time_ns() // 1000, read_manifest(store)
    pending = pending_files(base, files, roles, options, time)
    unlisted = base.files.keys() - set(map(str, files))
    gone = unlisted if mirror else superseded(unlisted, files)
    vacated = _vacated([base.files[name] for name in unlisted - gone], pending, options)
    gone |= {old.address for old, new in vacated if old.fingerprint == new.fingerprint}
    if not pending and not gone:
        return Update(base)

    settings, stored_roles = _digest(roles, options, time), base.roles
    written: dict[str, StoredFile] = {}
    stays = base.files.keys() - gone - set(map(str, pending))
    earlier = _earlier_columns([file for file in base.files.values() if file.address in stays])
    for source in _sources(pending, roles, options, time, earlier):
        schema = source.schema
        found = roles if schema.tabular else Roles(schema.task, schema.target, weight=schema.weight)
        found = _keeping(found, time)
        if (stays or written) and found != stored_roles:
            raise SettingsError(_other_roles(store, stored_roles, found))
        create_store(store)
        written |= _write(store, source, began, settings, time)
        stored_roles = found

    # A copy has another time, and on S3 may have another ETag. Then only the rows can tell.
    gone |= {old.address for old, new in vacated if _content(old) == _content(written[str(new)])}

    latest = base
    while True:
        merged = _merge(base, latest, written, gone, pending)
        if merged == latest.files:
            return Update(latest)
        if began / 1e6 < latest.horizon:
            raise StorageError(f"{store} was pruned during this ingest: run it again")
        if latest.roles not in (base.roles, stored_roles):
            raise SettingsError(_other_roles(store, latest.roles, stored_roles))
        manifest = Manifest(
            latest.number + 1, clock.time(), latest.horizon, stored_roles, time, merged
        )
        _require_one_schema(store, manifest)
        if commit(store, manifest):
            fresh = [name for name in written if merged[name] is written[name]]
            return Update(
                manifest,
                added=tuple(name for name in fresh if name not in latest.files),
                replaced=tuple(name for name in fresh if name in latest.files),
                dropped=tuple(name for name in latest.files if name not in merged),
            )
        latest = read_manifest(store)


def _digest(roles: Roles, options: ReadOptions, time: str | None) -> str:
    # Those left at their defaults are left out, so that a release with more reads nothing again.
    chosen = {name: v for name, v in vars(options).items() if v != getattr(DEFAULTS, name)}
    chosen |= {name: value for name, value in vars(roles).items() if value} | {"time": time}
    chosen.pop("storage_options", None)
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]


def _identity(file: StoredFile | None) -> object:
    return file and (file.fingerprint, file.settings)


def _keeping(roles: Roles, time: str | None) -> Roles:
    return roles if time in (None, *roles.keep) else replace(roles, keep=(*roles.keep, str(time)))


def _other_roles(store: Folder, stored: Roles, given: Roles) -> str:
    name = next(name for name, value in vars(stored).items() if value != getattr(given, name))
    return (
        f"{store} was ingested with {name} {getattr(stored, name)!r}, not {getattr(given, name)!r}"
        ": ingest all its files again, or use another store"
    )


def _vacated(
    unlisted: Sequence[StoredFile], pending: Sequence[InputFile], options: ReadOptions
) -> list[tuple[StoredFile, InputFile]]:
    """Stored files that are gone, each with a new one of its name and size that it may have become.

    If it has, its rows would count twice.
    """
    arrivals, pairs = defaultdict(list), []
    for file in pending:
        arrivals[file.name.rpartition("/")[2], file.size].append(file)
    for old in unlisted:
        alike = arrivals.get((old.address.rpartition("/")[2], old.fingerprint.size))
        if alike and not Folder(old.address, options.storage_options).is_file():
            pairs += [(old, new) for new in alike]
    return pairs


def _content(file: StoredFile) -> object:
    """The checksums of its columns."""
    return [
        (segment.arrays.get("X"), {name: segment.arrays[a] for name, a in segment.columns.items()})
        if file.layout.kind == "table"
        else segment.arrays
        for segment in file.segments
    ]


def _earlier_columns(files: Sequence[StoredFile]) -> Schema:
    """What stored files have settled: each column's name, its kind and the form of its dates."""
    layouts = list(dict.fromkeys(file.layout for file in files))
    types = dict.fromkeys(pair for layout in layouts for pair in layout.types)
    schema = Schema(
        numeric=tuple(name for name, alias in types if alias == "double"),
        categorical=tuple(name for name, alias in types if alias == "string"),
        keep=tuple(name for name, _ in types),
    )
    return with_text_settings(schema, [layout.columns("") for layout in layouts])


def _sources(
    files: Sequence[InputFile],
    roles: Roles,
    options: ReadOptions,
    time: str | None,
    earlier: Schema,
) -> Iterator[FileSource]:
    """Table files are read together, since one of them may settle a type for all."""
    roles = _keeping(roles, time)
    if plain := [file for file in files if file.format != "zarr"]:
        source = read_files(plain, roles, options, earlier)
        yield source if time is None else with_times(source, time, options)
    for file in files:
        if file.format == "zarr":
            if is_store(file.folder / file.name):
                raise SettingsError(
                    f"{file} is a store already: ingest the files that it came from"
                )
            source = group_source(file.folder / file.name, roles)
            yield replace(source.map(partial(_from, str(file))), files=(file,))
            file.require_unchanged()


def _from(origin: str, block: Block) -> Block:
    return replace(block, origin=origin)


def _write(
    store: Folder, source: FileSource, began: int, settings: str, time: str | None
) -> dict[str, StoredFile]:
    schema, segments = source.schema, defaultdict(list)
    write = partial(_write_blocks, store, began, schema, time)
    for segment in scan(source, write, chained, "Ingesting"):
        segments[segment.file].append(segment)
    stored = {}
    for file in source.files:
        address = str(file)
        if schema.tabular:
            layout = table_layout(schema, source.contents[address])
        else:
            layout = Layout(file.format, schema.numeric)
        set_aside = source.set_aside.get(address, 0)
        stored[address] = StoredFile(
            address, file.fingerprint, settings, layout, tuple(segments[address]), set_aside
        )
    return stored


def _write_blocks(
    store: Folder, began: int, schema: Schema, time: str | None, blocks: Iterator[Block]
) -> list[Segment]:
    # A task that runs twice writes two sets of segments, of which one is never named.
    with store.filling() as fill:
        return [
            write_segment(fill, f"{began}-{uuid4().hex[:16]}", block, schema, time)
            for block in blocks
        ]


def _merge(
    base: Manifest,
    latest: Manifest,
    written: Mapping[str, StoredFile],
    gone: set[str],
    pending: Sequence[InputFile],
) -> dict[str, StoredFile]:
    """Our changes to the base, on top of what other writers have committed since."""
    files = {
        address: file
        for address, file in latest.files.items()
        if address not in gone or file != base.files[address]
    }
    for file in pending:
        address = str(file)
        if _identity(files.get(address)) != _identity(written[address]):
            if files.get(address) != base.files.get(address):
                # Theirs may be the newer version.
                file.require_unchanged()
            files[address] = written[address]
    return dict(sorted(files.items()))


def _require_one_schema(store: Folder, manifest: Manifest) -> None:
    kinds = {file.layout.kind: file.address for file in manifest.files.values()}
    if len(kinds) > 1:
        raise DataError("one store cannot hold both " + " and ".join(list(kinds.values())[:2]))
    if manifest.rows:
        store_source(store, manifest)

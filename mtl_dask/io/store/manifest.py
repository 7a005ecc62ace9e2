"""The manifest: which files a store holds, in which segments. Writing one is the commit."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from mtl_dask.core.schema import Roles, Schema, with_tuples
from mtl_dask.errors import StorageError, require_intact, require_known_format
from mtl_dask.io.formats.widening import Columns
from mtl_dask.io.store.segment import GROUP, Array, Segment
from mtl_dask.io.tables import becomes_text, is_category, is_valueless
from mtl_dask.storage.folder import Fingerprint, Folder

FORMAT, VERSION = "mtl-dask store", 2
_NAME = re.compile(r"\d{10}\.json")


@dataclass(frozen=True)
class Layout:
    """The columns of a file as stored. Most files of a store share one."""

    #: "table", "svmlight" or "zarr".
    kind: str
    #: The columns of X.
    numeric: tuple[str, ...]
    #: The name and type of each of a table's columns.
    types: tuple[tuple[str, str], ...] = ()
    #: The columns that were text in the file.
    untyped: tuple[str, ...] = ()
    #: As in `Schema`. Format 1 has none of these, so its zones are unknown.
    zones: tuple[tuple[str, str], ...] = ()
    read_options: tuple[tuple[str, Any], ...] = ()
    date_formats: tuple[tuple[str, str], ...] = ()

    @cached_property
    def _columns(self) -> Columns:
        settings = self.zones, self.read_options, self.date_formats
        return Columns("", self.arrow_types(), frozenset(self.untyped), *settings)

    def columns(self, address: str) -> Columns:
        """Those of a file that has this layout."""
        return replace(self._columns, origin=address)

    def arrow_types(self) -> dict[str, pa.DataType]:
        levels = pa.dictionary(pa.int32(), pa.int64())
        return {
            name: levels if alias == "levels" else pa.type_for_alias(alias)
            for name, alias in self.types
        }


def table_layout(schema: Schema, columns: Columns) -> Layout:
    read = set(schema.columns)
    # Features have been converted to the schema's zones.
    zones = {name: dict(schema.zones).get(name, zone) for name, zone in columns.zones}
    types = tuple((name, _alias(kind)) for name, kind in columns.types.items() if name in read)
    untyped = tuple(sorted(columns.untyped & read))
    settings = tuple(zones.items()), columns.read_options, columns.date_formats
    return Layout("table", schema.numeric, types, untyped, *settings)


def _alias(kind: pa.DataType) -> str:
    """The type of what `as_column` makes of a column."""
    if pa.types.is_dictionary(kind):
        return "levels" if pa.types.is_integer(kind.value_type) else _alias(kind.value_type)
    if pa.types.is_decimal(kind):
        return "double" if kind.scale else "int64"
    if pa.types.is_timestamp(kind):
        return "timestamp[us]"
    if is_valueless(kind):
        return "null"
    return "string" if is_category(kind) or becomes_text(kind) else str(kind)


@dataclass(frozen=True)
class StoredFile:
    address: str
    fingerprint: Fingerprint
    #: A digest of the roles and options that it was read with. Other settings read it again.
    settings: str
    layout: Layout = field(repr=False)
    segments: tuple[Segment, ...]
    #: Rows that were left out for lack of a task or a target.
    set_aside: int = 0

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)


@dataclass(frozen=True)
class Manifest:
    #: 0 until something has been committed.
    number: int = 0
    #: In seconds since 1970, as is `horizon`.
    committed: float = 0.0
    #: Pruning may have deleted any segment begun before this that no manifest names.
    horizon: float = 0.0
    roles: Roles = field(default_factory=Roles)
    #: The kept column whose range each segment records.
    time: str | None = None
    #: By address, in the order of their rows.
    files: Mapping[str, StoredFile] = field(default_factory=dict)

    @property
    def segments(self) -> list[Segment]:
        return [segment for file in self.files.values() for segment in file.segments]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files.values())


def is_store(folder: Folder) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return bool(json.loads(folder.read("zarr.json"))["attributes"]["format"] == FORMAT)
    return False


def create_store(folder: Folder) -> None:
    """Mark the folder as ours before anything else is in it. Any number of writers may."""
    root = json.loads(GROUP) | {"attributes": {"format": FORMAT}}
    groups = {"zarr.json": json.dumps(root).encode()}
    groups |= {"manifests/zarr.json": GROUP, "segments/zarr.json": GROUP}
    for name, data in groups.items():
        if not folder.fingerprint(name):
            folder.write(name, data)


def manifest_name(number: int) -> str:
    return f"manifests/{number:010}.json"


def manifest_numbers(folder: Folder) -> list[int]:
    """Those that can be read, in order. Pruning leaves an empty object in place of the others."""
    found = (folder / "manifests").fingerprints()
    sizes = {int(name[:-5]): found[name].size for name in found if _NAME.fullmatch(name)}
    latest = max(sizes, default=0)
    return [number for number, size in sizes.items() if size or number == latest]


def read_manifest(folder: Folder, number: int | None = None) -> Manifest:
    """The latest manifest, or the one with a number. An empty one where none is committed."""
    number = number or max(manifest_numbers(folder), default=0)
    if not number:
        return Manifest()
    place = f"{folder}/{manifest_name(number)}"
    try:
        document = json.loads(folder.read(manifest_name(number)))
        require_known_format(
            folder, "store format", document["version"], VERSION, document["written_by"]
        )
        require_intact(place, _digest(document["store"]), document["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{place} is damaged or has been pruned") from error
    return _from_json(document["store"])


def commit(folder: Folder, manifest: Manifest) -> bool:
    """Whether the manifest was written. If not, another writer took its number first."""
    fields = _to_json(manifest)
    header = {"format": FORMAT, "version": VERSION, "written_by": version("mtl-dask")}
    data = json.dumps(header | {"sha256": _digest(fields), "store": fields}).encode()
    try:
        folder.write(manifest_name(manifest.number), data, replace=False)
    except FileExistsError:
        return False
    return True


def _digest(fields: Any) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _to_json(manifest: Manifest) -> dict[str, Any]:
    layouts: dict[Layout, int] = {}
    files = [
        vars(file)
        | {
            "layout": layouts.setdefault(file.layout, len(layouts)),
            "segments": [vars(segment) for segment in file.segments],
        }
        for file in manifest.files.values()
    ]
    tables = {"layouts": list(map(asdict, layouts)), "files": files}
    return vars(manifest) | {"roles": asdict(manifest.roles)} | tables


def _from_json(fields: dict[str, Any]) -> Manifest:
    layouts = [Layout(**with_tuples(layout)) for layout in fields.pop("layouts")]
    files = {}
    for file in fields.pop("files"):
        files[file["address"]] = replace(
            StoredFile(**file),
            fingerprint=Fingerprint(*file["fingerprint"]),
            layout=layouts[file["layout"]],
            segments=tuple(map(_segment, file["segments"])),
        )
    return replace(Manifest(**fields), roles=Roles(**with_tuples(fields["roles"])), files=files)


def _segment(fields: dict[str, Any]) -> Segment:
    arrays = {name: Array(*array) for name, array in fields.pop("arrays").items()}
    return Segment(**with_tuples(fields), arrays=arrays)

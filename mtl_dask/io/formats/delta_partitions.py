"""The part of a Delta table that a location such as `sales/region=north` means.

Only the log says which partition a file is in. Under column mapping, folders have random names.
"""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

import pyarrow as pa

from mtl_dask.io.formats.delta import DeltaFile
from mtl_dask.io.formats.input_file import NULL_PARTITION
from mtl_dask.io.formats.patterns import WILDCARD, would_list
from mtl_dask.storage.folder import Folder


def files_at(place: Folder, files: Sequence[DeltaFile]) -> list[DeltaFile]:
    """Those of one table's files that a folder or a glob takes in."""
    if not files:
        return []
    table, keys = files[0].folder.address, files[0].constants.keys()
    above = table if place.address.startswith(f"{table}/") else ""
    conditions, names = [], []
    for name in place.address.removeprefix(above).split("/"):
        key, equals, text = name.partition("=")
        if equals and unquote(key) in keys:
            conditions.append((unquote(key), text))
            name = f"{quote(unquote(key), safe='')}=*"
        names.append(name)
    any_partition = replace(place, address=above + "/".join(names))
    return [
        file
        for file in files
        if all(_is_named(file.constants[key], text) for key, text in conditions)
        and (would_list(any_partition, str(file)) or would_list(any_partition, _hive_address(file)))
    ]


def _hive_address(file: DeltaFile) -> str:
    """Where the file would lie if its folders were named after its partition."""
    folders = [
        f"{quote(key, safe='')}={quote(_text(value), safe='')}"
        for key, value in file.constants.items()
    ]
    return "/".join([file.folder.address, *folders, file.name.rpartition("/")[2]])


def _text(value: pa.Scalar) -> str:
    return value.cast(pa.string()).as_py() if value.is_valid else NULL_PARTITION


def _is_named(value: pa.Scalar, written: str) -> bool:
    """Writers spell one value in several ways, such as 01 and 1, so it is compared as a value."""
    text = unquote(written)
    if WILDCARD.search(written) and fnmatchcase(_text(value), text):
        return True
    if not value.is_valid:
        return text in (NULL_PARTITION, "")
    if pa.types.is_timestamp(value.type):
        value = value.cast(pa.timestamp("us"))
        text = text.removesuffix("Z")
    try:
        return bool(pa.scalar(text).cast(value.type) == value)
    except pa.ArrowInvalid:
        return False

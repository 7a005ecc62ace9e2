"""Locations with wildcards in them."""

import re
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate

from mtl_dask.storage.folder import Folder

WILDCARD = re.compile(r"[*?\[]")


def split_pattern(place: Folder) -> tuple[Folder, str]:
    """The folder above a location's first wildcard, and the pattern below it, if there is one."""
    pattern = ""
    while WILDCARD.search(place.address) and not (place.is_local and Path(place.address).exists()):
        place, name = place.split()
        if not name:
            break
        pattern = f"{name}/{pattern}".rstrip("/")
    return place, pattern


def would_list(place: Folder, address: str) -> bool:
    """Whether a location takes in the file at an address: as itself, inside it or by a pattern."""
    root, pattern = split_pattern(place)
    if not pattern or not address.startswith(f"{root}/"):
        return f"{address}/".startswith(f"{place}/")
    name = PurePosixPath(address.removeprefix(f"{root}/"))
    return any(re.match(glob_translate(pattern), str(path)) for path in (name, *name.parents[:-1]))

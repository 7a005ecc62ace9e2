"""Paths, folders and globs, listed once into files that are known by their fingerprints."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate

from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.formats.input_file import CODECS, InputFile, fingerprint_of, is_visible
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.storage.folder import Fingerprint, Folder, Location

_FORMATS = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".svmlight", ".svm", ".libsvm"], "svmlight"),
}
#: Tables when they are asked for by name, but more often notes when they lie in a folder.
_PLAIN = (".txt", ".dat")
_WILDCARD = re.compile(r"[*?\[]")


def list_files(
    locations: Sequence[Location], options: ReadOptions, *, allow_empty: bool = False
) -> list[InputFile]:
    """The files at each location in turn, sorted by name and once each."""
    files: dict[str, InputFile] = {}
    for location in locations:
        place = Folder.at(location, options.storage_options)
        found = _files_at(place, options)
        if not found and not allow_empty:
            if place.children():
                raise DataError(f"{place} holds no Parquet, CSV or svmlight file: set format")
            raise StorageError(f"there is no data at {place}")
        files |= {str(file): file for file in found}
    return list(files.values())


def split_pattern(place: Folder) -> tuple[Folder, str]:
    """The folder above a location's first wildcard, and the pattern below it, if there is one."""
    pattern = ""
    while _WILDCARD.search(place.address) and not (place.is_local and Path(place.address).exists()):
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


def _files_at(place: Folder, options: ReadOptions) -> list[InputFile]:
    above, name = place.split()
    if fingerprint := fingerprint_of(above, name):
        is_file = above.fingerprint(name) is not None
        form = options.format or _format(name, plain="csv") if is_file else "zarr"
        if form is None:
            raise DataError(f"{place} is not named as a Parquet, CSV or svmlight file: set format")
        return [InputFile(above, name, fingerprint, form)]
    root, pattern = split_pattern(place)
    plain = "csv" if any(suffix in pattern for suffix in _PLAIN) else None
    return [
        InputFile(root, name, fingerprint, form)
        for name, fingerprint in sorted(_matches(root, pattern).items())
        if is_visible(name) and (form := options.format or _format(name, plain))
    ]


def _matches(root: Folder, pattern: str) -> dict[str, Fingerprint]:
    if not pattern:
        return root.fingerprints()
    if not root.is_local:
        found = root.fingerprints()
        return {name: found[name] for name in found if would_list(root / pattern, f"{root}/{name}")}
    found = {}
    # Unlike a listing of the root, this enters only the folders that the pattern names.
    for name in glob.iglob(pattern, root_dir=root.address, recursive=True):  # noqa: PTH207
        if fingerprint := root.fingerprint(name):
            found[name] = fingerprint
        else:
            found |= {f"{name}/{k}": v for k, v in (root / name).fingerprints().items()}
    return found


def _format(name: str, plain: str | None) -> str | None:
    path = PurePosixPath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in CODECS else path).suffix
    return _FORMATS.get(suffix, plain if suffix in _PLAIN or path.suffix in CODECS else None)

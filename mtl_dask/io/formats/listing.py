"""Paths, folders and globs, listed once into files that are known by their fingerprints."""

import glob
import re
import warnings
from collections.abc import Sequence
from itertools import compress
from pathlib import PurePosixPath

from mtl_dask.core.threads import thread_map
from mtl_dask.errors import DataError, SkippedFileWarning, StorageError
from mtl_dask.io.formats.delta import LOG, table_files
from mtl_dask.io.formats.delta_partitions import files_at
from mtl_dask.io.formats.input_file import CODECS, InputFile, fingerprint_of, is_visible
from mtl_dask.io.formats.options import ReadOptions
from mtl_dask.io.formats.patterns import split_pattern, would_list
from mtl_dask.io.formats.table_formats import delta_tables
from mtl_dask.storage.folder import Fingerprint, Folder, Location

_FORMATS = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".svmlight", ".svm", ".libsvm"], "svmlight"),
}
#: Tables when they are asked for by name, but more often notes when they lie in a folder.
_PLAIN = (".txt", ".dat")
#: How Athena, Hive and Trino name their files: with no extension, or only a number or a codec.
_BARE = re.compile(r"(?i)(^|/)[^./]+(\.c\d+)?(\.(snappy|zstd))?$")
_PARQUET_WITH_CODEC = re.compile(r"\.parquet\.(gzip|gz|snappy|zstd|zst|lz4|br|brotli)$")
#: What lies beside data without being any.
_NOTES = re.compile(
    r"(?i)(^|/)(readme|license|licence|notes|makefile|thumbs\.db|desktop\.ini)[^/]*$"
    r"|\.(md|rst|pdf|html?|docx?|png|jpe?g|svg|ya?ml|toml|py|ipynb|r|sh|sql|log|crc|md5|sha\d*)$"
)


def list_files(
    locations: Sequence[Location], options: ReadOptions, *, allow_empty: bool = False
) -> list[InputFile]:
    """The files at each location in turn, sorted by name and once each."""
    files: dict[str, InputFile] = {}
    for location in locations:
        place = Folder.at(location, options.storage_options)
        found = _files_at(place, options)
        if not found and not allow_empty:
            if LOG in (children := place.children()):
                raise DataError(f"the Delta table {place} has no rows")
            if children:
                raise DataError(f"{place} holds no Parquet, CSV or svmlight file: set format")
            raise StorageError(f"there is no data at {place}")
        files |= {str(file): file for file in found}
    return list(files.values())


def _files_at(place: Folder, options: ReadOptions) -> list[InputFile]:
    above, name = place.split()
    if fingerprint := fingerprint_of(above, name):
        form = (options.format or _format(name, plain="csv")) if place.is_file() else "zarr"
        file = InputFile(above, name, fingerprint, form or "parquet")
        if form is None and not _is_parquet(file):
            raise DataError(f"{place} is not named as a Parquet, CSV or svmlight file: set format")
        return [file]
    root, pattern = split_pattern(place)
    # On disk, a pattern is followed without a listing of all that lies below its root.
    listed = None if pattern and root.is_local else root.fingerprints()
    found = _on_disk(root, pattern) if listed is None else _matches(listed, root, pattern)
    found = {name: found[name] for name in found if is_visible(name)}
    files: list[InputFile] = []
    for table in delta_tables(root, found, listed):
        files += files_at(place, table_files(table))
        found = {k: v for k, v in found.items() if not f"{root}/{k}".startswith(f"{table}/")}
    plain = "csv" if any(suffix in pattern for suffix in _PLAIN) else None
    others: list[InputFile] = []
    for name, fingerprint in found.items():
        form = options.format or _format(name, plain)
        (files if form else others).append(InputFile(root, name, fingerprint, form or "parquet"))
    return sorted(files + _parquet_among(others, warn=bool(files)), key=str)


def _parquet_among(others: Sequence[InputFile], warn: bool) -> list[InputFile]:
    """Those that are Parquet under a name that does not say so. The rest are named in a warning."""
    others = [file for file in others if file.size and not _NOTES.search(file.name)]
    verdicts = thread_map(_is_parquet, others)
    found = list(compress(others, verdicts))
    skipped = [file for file, verdict in zip(others, verdicts, strict=True) if not verdict]
    if skipped and (warn or found):
        more = f" and {len(skipped) - 1:,} more file(s)" if len(skipped) > 1 else ""
        message = f"passed over {skipped[0]}{more}: not named as Parquet, CSV or svmlight"
        warnings.warn(message, SkippedFileWarning, stacklevel=2)
    return found


def _is_parquet(file: InputFile) -> bool:
    # A name such as a.parquet.tmp or a.bak is that of a copy.
    if not _BARE.search(file.name) or file.size < 12:
        return False
    with file.open() as raw:
        return bool(raw.read_at(4, 0) == b"PAR1")


def _matches(listed: dict[str, Fingerprint], root: Folder, pattern: str) -> dict[str, Fingerprint]:
    if not pattern:
        return listed
    return {name: listed[name] for name in listed if would_list(root / pattern, f"{root}/{name}")}


def _on_disk(root: Folder, pattern: str) -> dict[str, Fingerprint]:
    found = {}
    for name in glob.iglob(pattern, root_dir=root.address, recursive=True):  # noqa: PTH207
        if fingerprint := root.fingerprint(name):
            found[name] = fingerprint
        else:
            found |= {f"{name}/{k}": v for k, v in (root / name).fingerprints().items()}
    return found


def _format(name: str, plain: str | None) -> str | None:
    if _PARQUET_WITH_CODEC.search(name.lower()):
        return "parquet"
    path = PurePosixPath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in CODECS else path).suffix
    return _FORMATS.get(suffix, plain if suffix in _PLAIN or path.suffix in CODECS else None)

"""An output file, which harms nothing that is there, and appears whole or not at all."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.formats.patterns import split_pattern, would_list
from mtl_dask.io.formats.writers import ZARR_FORMAT, write_zarr, writer_for
from mtl_dask.io.streaming import Compute, computed_tables
from mtl_dask.storage.disk import publish, remove_abandoned, staging
from mtl_dask.storage.folder import Folder, Location


def require_apart(output: Folder, inputs: Iterable[Location]) -> None:
    """Refuse an output that is an input, holds one, or would be read as one the next time."""
    for location in inputs:
        place = Folder.at(location)
        if would_list(place, output.address) or would_list(output, split_pattern(place)[0].address):
            raise StorageError(f"the output {output} overlaps the input {place}")


def require_room_for_output(output: Folder, inputs: Iterable[Location] = ()) -> None:
    """Refuse an output of no known format, or one that would harm what is there."""
    require_apart(output, inputs)
    others = output.children()
    if writer_for(output.split()[1]) is write_zarr:
        if output.is_file():
            raise StorageError(f"{output} is a file, but zarr is written as a folder")
        with suppress(FileNotFoundError, ValueError, KeyError):
            attributes = json.loads(output.read("zarr.json"))["attributes"]
            if attributes["format"] == ZARR_FORMAT:
                others = sorted(set(others) - {"zarr.json", *attributes["columns"]})
    if others:
        raise StorageError(f"{output} is a folder that holds something else: {others[0]}")


def write_output(
    source: Source,
    compute: Compute,
    output: Folder,
    watch: Callable[[pa.Table], None] = lambda table: None,
    unwritten: Sequence[str] = (),
) -> int:
    """Write one Parquet or CSV file, or a zarr group, as the name says. Returns the row count.

    Workers read and compute, and only this process writes. `watch` sees each table as it passes,
    with the `unwritten` columns too.
    """
    require_room_for_output(output)
    rows = 0

    def checked(tables: Iterable[pa.Table], fields: pa.Schema) -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += table.num_rows
            watch(table)
            table = table.drop_columns(list(unwritten))
            yield table if table.schema == fields else table.cast(fields)

    name = output.split()[1]
    with closing(computed_tables(source, compute)) as tables:
        if (first := next(tables, None)) is None:
            raise DataError("the data has no rows")
        fields = first.drop_columns(list(unwritten)).schema
        with _published(output) as path:
            writer_for(name)(path, fields, checked(chain([first], tables), fields))
    return rows


@contextmanager
def _published(output: Folder) -> Iterator[Path]:
    """A local path whose content becomes the output if all goes well."""
    if output.is_local:
        path = Path(output.address)
        remove_abandoned(path.parent)
        with staging(path) as staged:
            yield staged
            if path.is_dir() and not staged.is_dir():
                path.rmdir()
            publish(staged, path)
        return
    with TemporaryDirectory() as scratch:
        yield (staged := Path(scratch, "output"))
        if staged.is_file():
            above, name = output.split()
            above.upload(name, staged)
        else:
            _upload_group(staged, output)


def _upload_group(staged: Path, output: Folder) -> None:
    """Many objects cannot change at once, so until they all have, the root is no zarr group."""
    root, stale = (staged / "zarr.json").read_bytes(), set(output.names()) - {"zarr.json"}
    attributes = json.loads(root)["attributes"]
    attributes["columns"] += {name.partition("/")[0] for name in stale}
    output.write(
        "zarr.json", json.dumps({"node_type": "unfinished", "attributes": attributes}).encode()
    )
    output.delete(*stale)
    for path in staged.glob("*/**/*"):
        if path.is_file():
            output.upload(path.relative_to(staged).as_posix(), path)
    output.write("zarr.json", root)

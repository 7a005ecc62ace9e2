"""A user's own zarr group, read in place."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.block import Block
from mtl_dask.engine.source import Source
from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.memory.arrays import array_schema, require_same_length, zarr_parts
from mtl_dask.storage.folder import Folder

_MEMBERS = {"X": "X", "y": "y", "task": "task", "sample_weight": "weight"}


def zarr_source(folder: Folder) -> Source:
    """Arrays `X`, `y`, `task` and `sample_weight`, or a subgroup of those for each task."""
    import zarr

    try:
        group = zarr.open_group(folder.zarr_store(), mode="r")
    except (FileNotFoundError, zarr.errors.BaseZarrError) as error:
        raise StorageError(f"{folder} is not a zarr group") from error
    if "X" in group:
        return _source(group, str(folder))
    sources = {name: _source(member, f"{folder}/{name}") for name, member in sorted(group.groups())}
    if not sources:
        raise DataError(f"{folder} holds neither an array X nor a subgroup for each task")
    (first, example), parts, start = next(iter(sources.items())), [], 0
    for name, source in sources.items():
        if source.schema != example.schema:
            raise DataError(f"subgroups {first!r} and {name!r} of {folder} hold different columns")
        in_group = partial(_read_task, str(folder), start, name)
        parts += [replace(part, read=partial(in_group, part.read)) for part in source.parts]
        start += source.n_rows or 0
    return Source(replace(example.schema, task="task"), parts)


def _source(group: Any, origin: str) -> Source:
    arrays = {role: group[name] for name, role in _MEMBERS.items() if name in group}
    if "X" not in arrays:
        raise DataError(f"{origin} holds no array X")
    schema = array_schema(arrays)
    require_same_length(arrays)
    return Source(schema, zarr_parts(arrays, origin))


def _read_task(
    origin: str, start: int, name: str, read: Callable[[], Iterable[Block]]
) -> Iterator[Block]:
    """Rows are numbered through the whole group, as they are once it has been ingested."""
    for block in read():
        own = block.positions
        assert isinstance(own, range)
        task = pd.Categorical.from_codes(np.zeros(len(block), np.int8), [name])
        positions = range(start + own.start, start + own.stop)
        yield replace(block, task=task, origin=origin, positions=positions)

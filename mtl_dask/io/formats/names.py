"""Column names as people type them: case and spacing do not matter where nothing else differs."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from mtl_dask.core.schema import Roles, Schema


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "", normalize("NFC", name)).casefold()


def named(columns: Roles | Schema) -> tuple[str, ...]:
    """The columns that are asked for by name."""
    if isinstance(columns, Schema):
        return columns.columns
    others = (*(columns.features or ()), *columns.categorical, *columns.keep)
    return (*essential(columns), *others)


def essential(columns: Roles | Schema) -> tuple[str, ...]:
    """The columns that every file must have. In a file that lacks another, that one is missing."""
    single = (columns.task, columns.weight, columns.offset)
    return (*(name for name in single if name is not None), *columns.target)


def respell(header: Sequence[str], known: Iterable[str]) -> tuple[str, ...]:
    """A file's column names, spelled as the known ones that they stand for."""
    exact, present = set(known), set(header)
    if present <= exact:
        return tuple(header)
    spelling = {loose(name): name for name in sorted(exact - present)}
    return tuple(name if name in exact else spelling.get(loose(name), name) for name in header)

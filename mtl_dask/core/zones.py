"""Time zones. Blocks hold times as a clock shows them, and their schema says which clock.

A zone is a name or offset that Arrow knows, NAIVE or LOCAL. None is an unknown zone, whose times
are taken as they stand.
"""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from mtl_dask.core.block import Block
from mtl_dask.errors import DataError
from mtl_dask.formula.inputs import LOCAL, NAIVE, is_named

UTC = "UTC"


def zone_of(kind: pa.DataType) -> str | None:
    """That of a column of this type. Days have none."""
    if not pa.types.is_timestamp(kind):
        return None
    return UTC if kind.tz in ("+00:00", "Etc/UTC", "utc") else kind.tz or NAIVE


def require_comparable(
    name: str, given: str | None, wanted: str | None, origin: str = "", other: str = "training"
) -> None:
    """Refuse times that cannot be put on the wanted clock."""
    if given is None or wanted is None:
        return
    column = f"column {name!r}" + (f" of {origin}" if origin else "")
    if (given == NAIVE) != (wanted == NAIVE):
        remedy = (
            "give it its zone" if given == NAIVE else "convert it to that clock, without a zone"
        )
        raise DataError(
            f"{column} has {_in_words(given)}, but {_in_words(wanted)} in {other}: {remedy}"
        )
    if (given, wanted) == (UTC, LOCAL):
        raise DataError(
            f"{column} is in UTC, but had {_in_words(wanted)} in {other}: convert it to local time"
        )


def _in_words(zone: str) -> str:
    return {NAIVE: "no time zone", LOCAL: "local offsets"}.get(zone, f"the time zone {zone}")


def conversions(given: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The columns whose clock has to change, each with its present and its wanted zone."""
    return {
        name: (given[name], wanted[name])
        for name in given.keys() & wanted.keys()
        if given[name] != wanted[name] and is_named(given[name]) and is_named(wanted[name])
    }


def convert_clocks(changes: Mapping[str, tuple[str, str]], block: Block) -> Block:
    """For rows that have been read already. An hour that occurs twice is taken as the first."""
    columns = dict(block.columns)
    for name in changes.keys() & columns.keys():
        given, wanted = changes[name]
        times = pc.assume_timezone(pa.array(columns[name]), given, ambiguous="earliest")
        clock = pc.local_timestamp(times.cast(pa.timestamp("us", wanted)))
        columns[name] = clock.to_numpy(zero_copy_only=False)
    return replace(block, columns=columns)

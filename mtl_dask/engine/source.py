"""A lazy sequence of row blocks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
from dask.typing import Key

from mtl_dask.core.block import Block
from mtl_dask.core.schema import Schema

Step = Callable[[Block], Iterable[Block]]


@dataclass(frozen=True)
class Part:
    """How to read some consecutive rows. It goes to workers, so it holds paths and slices."""

    read: Callable[..., Iterable[Block]]
    #: Roughly the work of reading it, in bytes.
    nbytes: int
    rows: int | None = None
    #: Keys in the source's Dask graph whose results `read` takes.
    inputs: tuple[Key, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    schema: Schema
    parts: Sequence[Part]
    graph: Mapping[Key, Any] = field(default_factory=dict)
    #: Rows that are in this process already are worked on here, never sent to a cluster.
    in_memory: bool = False
    #: Applied to each block as it is read.
    steps: tuple[Step, ...] = ()

    @property
    def n_rows(self) -> int | None:
        """The number of rows, where it is known without reading them."""
        counts = [part.rows for part in self.parts]
        return None if None in counts else sum(filter(None, counts))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def map(self, change: Callable[[Block], Block], schema: Schema | None = None) -> Self:
        """Change each block's columns."""
        return self.flat_map(partial(_as_step, change), schema)

    def flat_map(self, step: Step, schema: Schema | None = None) -> Self:
        """Replace each block by any number of blocks that hold the same rows."""
        return replace(self, steps=(*self.steps, step), schema=schema or self.schema)

    def filter(self, keep: Callable[[Block], Any]) -> Self:
        """Keep the rows for which `keep(block)` is true."""
        parts = [replace(part, rows=None) for part in self.parts]
        return replace(self.map(partial(_filtered, keep)), parts=parts)

    def in_any_order(self) -> Self:
        """For work that does not care for the order of rows, and so need not pay to restore it."""
        return replace(self, steps=tuple(step for step in self.steps if step is not in_file_order))

    def blocks(self) -> Iterator[Block]:
        """Read them here, one after the other. Not for a source with a Dask graph."""
        return chain.from_iterable(read_part(part, (), self.steps) for part in self.parts)

    def __repr__(self) -> str:
        rows = "" if self.n_rows is None else f"{self.n_rows:,} rows, "
        features = len(self.schema.features)
        return f"<{type(self).__name__}: {rows}{features:,} features, {len(self.parts):,} parts>"


def read_part(part: Part, inputs: Sequence[Any], steps: Sequence[Step]) -> Iterator[Block]:
    return after_steps(part.read(*inputs), steps)


def after_steps(blocks: Iterable[Block], steps: Sequence[Step]) -> Iterator[Block]:
    """No step or consumer sees an empty block."""
    blocks = filter(len, blocks)
    for step in steps:
        blocks = filter(len, chain.from_iterable(map(step, blocks)))
    return blocks


def in_file_order(block: Block) -> Iterator[Block]:
    """The step that undoes a store's grouping by task."""
    positions = np.asarray(block.positions)
    slots = np.full(np.ptp(positions) + 1, -1)
    slots[positions - positions.min()] = np.arange(len(positions))
    yield block.take(slots[slots >= 0])


def chained(lists: Iterable[Iterable[Any]]) -> list[Any]:
    """Merges summaries that are lists."""
    return list(chain(*lists))


def _as_step(change: Callable[[Block], Block], block: Block) -> Iterable[Block]:
    return (change(block),)


def _filtered(keep: Callable[[Block], Any], block: Block) -> Block:
    mask = keep(block)
    return block if mask.all() else block.take(mask)

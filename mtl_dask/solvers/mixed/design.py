"""The rows of a fit, and the passes that turn them into statistics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

from mtl_dask.core import labels
from mtl_dask.core.block import Block, Column
from mtl_dask.core.limits import memory_limit
from mtl_dask.core.matrices import dense
from mtl_dask.core.threads import slices
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source, chained
from mtl_dask.features.periods import TIME
from mtl_dask.moments.kernel import sort_by_cell
from mtl_dask.moments.scanning import scan_statistics
from mtl_dask.moments.statistics import Statistics
from mtl_dask.solvers.mixed.nesting import Chain
from mtl_dask.solvers.mixed.standardization import Standardization
from mtl_dask.solvers.mixed.targets import regression_statistics
from mtl_dask.solvers.mixed.terms import Terms

#: Stored rows up to this size are read once and kept, by a fit that needs several passes.
HELD_BYTES = 2**28
#: Kept rows are cut into pieces that stay in cache while they are reweighted.
PIECE_ROWS = 2**16
#: Enough rows to show most crossings. A pass over all of them finds any other.
HEAD_ROWS = 100_000


@dataclass(frozen=True)
class Design:
    #: Encoded rows, with the first group as their tasks and the others among their columns.
    #: None where only their statistics are at hand.
    source: Source | None
    task: str
    #: The task's chain first. Passes check the nesting.
    chains: tuple[Chain, ...]
    #: Those of the first chain under the rows' own weights, where they are known already.
    statistics: Statistics | None = None
    #: Whether y holds classes, which become targets of ±1.
    classes: bool = False
    #: For rows that are held with codes in place of their labels: the sorted labels.
    labels: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Under a link: the rough mean of each column of y.
    typical_target: np.ndarray | None = None
    #: Whether each pass reads the rows again, even for one chain.
    is_reread: bool = False

    @property
    def rows(self) -> Source:
        assert self.source is not None
        return self.source

    def scan(self, terms: Terms, chain: Chain) -> Statistics:
        """One pass, for one cell with targets for each level of the chain's first grouping."""
        rows = self.rows
        if chain != (self.task,):
            rows = rows.map(partial(_grouped_by, self.task, chain[0]))
        # Crossed groupings are coupled through every level, so none can stay on a worker.
        shard = len(self.chains) == 1
        found = scan_statistics(rows, classes=self.classes, shard=shard, **terms.layout(chain))
        return regression_statistics(found, None)

    def mapped(self, change: Callable[[Block], Block], targets: tuple[str, ...]) -> "Design":
        """With other targets and weights. Held rows that are read again are changed once."""
        source = self.rows.map(change, replace(self.rows.schema, target=targets))
        design = replace(self, source=source, statistics=None, classes=False)
        is_reread = self.is_reread or len(self.chains) > 1
        return design.materialised() if is_reread else design

    def scale(self) -> tuple[Standardization, float]:
        """The features' mean and variance, and the mean weight, from a light pass."""
        origin = dense(head(self.rows)[0].X[:1])[0].astype(np.float64)
        sums = scan(self.rows, partial(_sums, origin), partial(np.sum, axis=0), "Scaling")
        rows, weight = sums[:2]
        mean, squares = sums[2:].reshape(2, -1) / weight
        deviation = np.sqrt(np.maximum(squares - mean**2, 0))
        return Standardization.from_deviation(origin, mean, deviation), float(weight / rows)

    def materialised(self) -> "Design":
        """With the steps of held rows applied once and for all, unless that takes much memory."""
        if (
            not self.labels
            or 8 * (self.rows.n_rows or 0) * len(self.rows.schema.numeric) > HELD_BYTES
        ):
            return self
        blocks = scan(self.rows, list, chained, "Loading")
        return replace(self, source=_in_memory(self.rows, blocks))

    def held(self) -> "Design":
        """The same, read and coded once, if the rows are small enough."""
        if self.source is None:
            return self
        source, n = self.rows, len(self.rows.schema.numeric)
        if self.labels or source.n_rows is None:
            return self
        size = source.n_rows * 8 * (n + 4)
        if source.in_memory:
            # Asking for the limit imports distributed, which takes longer than a small fit.
            fits = size < HELD_BYTES // 8 or size <= memory_limit() // 4
        else:
            fits = size <= HELD_BYTES and not current_client()
        if not fits:
            return self
        groups = [name for chain in self.chains for name in chain]
        found = scan(source, partial(_factorized, self.task, groups), chained, "Loading")
        if not found:
            return self
        known, recoded = {}, {}
        for name in groups:
            known[name], recoded[name] = labels.union([own[name] for _, own in found], name)
        blocks = []
        for number, (block, _) in enumerate(found):
            codes = {name: recoded[name][number].take(block.columns[name]) for name in groups}
            task = codes.pop(self.task)
            blocks.append(replace(block, task=task, columns=_times(block) | codes))
        return replace(self, source=_in_memory(source, blocks), statistics=None, labels=known)


def head(rows: Source) -> list[Block]:
    """Some rows of the first part that has any."""
    for part in rows.parts:
        if blocks := scan(replace(rows, parts=[part]), _first_rows, chained):
            return blocks
    return []


def _first_rows(blocks: Iterator[Block]) -> list[Block]:
    return [
        block.take(slice(HEAD_ROWS)) for block in islice(filter(len, map(Block.counted, blocks)), 1)
    ]


def _sums(origin: np.ndarray, blocks: Iterator[Block]) -> np.ndarray:
    """The rows, their weight, each feature's weighted gaps, and then its squared ones."""
    sums = np.zeros(2 + 2 * len(origin))
    for block in map(Block.counted, blocks):
        gaps, weights = dense(block.X) - origin, block.weights
        sums += np.r_[len(block), weights.sum(), weights @ gaps, weights @ gaps**2]
    return sums


def group_column(task: str, group: str, block: Block) -> Column:
    """Rows that have no tasks are all of one."""
    if group != task:
        return block.columns[group]
    return np.zeros(len(block), np.int64) if block.task is None else block.task


def _grouped_by(task: str, group: str, block: Block) -> Block:
    columns = {**block.columns, task: group_column(task, task, block)}
    return replace(block, task=columns[group], columns=columns)


def _factorized(
    task: str, groups: Sequence[str], blocks: Iterator[Block]
) -> list[tuple[Block, dict[str, np.ndarray]]]:
    found = []
    for block in filter(len, map(Block.counted, blocks)):
        codes, known = {}, {}
        for name in groups:
            codes[name], known[name] = _distinct(group_column(task, name, block), block, name)
        block = replace(block, task=None, columns=_times(block) | codes)
        if block.X.shape[1]:
            # With a level's rows side by side, each pass fetches its figures once.
            cells = codes[groups[0]].astype(np.uint32)
            block = block.take(sort_by_cell(cells, len(known[groups[0]]))[0])
        found.append((block, known))
    return found


def _times(block: Block) -> dict[str, np.ndarray]:
    return {TIME: block.columns[TIME]} if TIME in block.columns else {}


def _distinct(column: Column, block: Block, role: str) -> tuple[np.ndarray, np.ndarray]:
    """As `labels.distinct`. Integers that lie close together need no hashing."""
    if column.dtype.kind != "i" or int(column.max()) - (low := int(column.min())) > 4 * len(column):
        return labels.distinct(column, block, role)
    present = np.bincount(offsets := column.astype(np.intp) - low) > 0
    return (present.cumsum() - 1).take(offsets), np.flatnonzero(present) + low


def _in_memory(source: Source, blocks: Sequence[Block]) -> Source:
    pieces = [block.take(rows) for block in blocks for rows in slices(len(block), PIECE_ROWS)]
    parts = [Part(partial(iter, [piece]), len(piece), len(piece)) for piece in pieces]
    return Source(source.schema, parts, in_memory=True)

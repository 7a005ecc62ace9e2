"""A compact copy of the rows, through which crossed groupings act on each other.

It has each row's level in every chain, its weight, and the features on which levels have slopes.
It lies on the workers, which spill it as they need to, or here: in memory, or in temporary files.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from mtl_dask.core.block import Block
from mtl_dask.core.labels import LabelCodes
from mtl_dask.core.matrices import dense, select_columns
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.partitions import Partitions
from mtl_dask.kernels.compilation import frozen, inlined, kernel
from mtl_dask.kernels.vectors import (
    ALL,
    LANES,
    Vector,
    aligned_zeros,
    load,
    store,
)
from mtl_dask.solvers.mixed.design import Design, group_column
from mtl_dask.solvers.mixed.hierarchy import Hierarchy
from mtl_dask.storage.documents import LOADING_ARRAYS

#: Each thread keeps this much in memory, unless the rows were there already.
HELD_BYTES = 2**26
#: The columns of a table are a multiple of this.
PANEL = 2 * LANES
#: The rows whose fitted values stay in the first cache between reading and writing.
STRIP = 256


class Piece(NamedTuple):
    #: (chains, rows): where the level's coefficients start in the table of all chains'.
    starts: np.ndarray
    values: np.ndarray
    #: Empty for ones.
    weight: np.ndarray


@dataclass(frozen=True)
class CodedRows:
    pieces: Partitions[list[Piece | Path]]
    #: The slopes of chain c are on the values columns[bounds[c]:bounds[c + 1]].
    columns: np.ndarray
    bounds: np.ndarray
    #: Chain c has the table's rows from offsets[c] to offsets[c + 1].
    offsets: np.ndarray
    folder: TemporaryDirectory[str] | None

    @classmethod
    def of(cls, design: Design, hierarchies: Sequence[Hierarchy]) -> "CodedRows":
        slopes = [hierarchy.random_columns[:-1] for hierarchy in hierarchies]
        features, columns = np.unique(np.concatenate(slopes), return_inverse=True)
        sizes = [len(own) + 1 for own in slopes]
        groupings = [hierarchy.groupings[0] for hierarchy in hierarchies]
        offsets = np.cumsum(
            [0, *(size * len(g.labels) for size, g in zip(sizes, groupings, strict=True))]
        )
        spills = not design.rows.in_memory and not current_client()
        folder = TemporaryDirectory(prefix="mtl-dask-") if spills else None
        coder = _Coder(
            design.task,
            [LabelCodes(grouping.name, grouping.labels) for grouping in groupings],
            sizes,
            offsets,
            features,
            hierarchies[0].centre[features],
            Path(folder.name) if folder else None,
        )
        pieces = Partitions.of_runs(design.rows, coder, "Coding levels")
        return cls(pieces, columns, np.cumsum([0, *map(len, slopes)]), offsets, folder)

    def product(self, table: np.ndarray, reads: range, writes: range) -> np.ndarray:
        """Zᵀ W Z @ table, from the coefficients of some chains to the rows of some."""
        layout = frozen(self.columns, np.uintp), frozen(self.bounds, np.intp)
        chains = reads.start, reads.stop, writes.start, writes.stop
        wanted = slice(self.offsets[writes.start], self.offsets[writes.stop])
        first, *others = self.pieces.map(partial(_product, layout, chains, frozen(table), wanted))
        return sum(others, first)


@dataclass(frozen=True)
class _Coder:
    task: str
    labels: list[LabelCodes]
    sizes: list[int]
    offsets: np.ndarray
    features: np.ndarray
    centre: np.ndarray
    folder: Path | None

    def __call__(self, blocks: Iterator[Block]) -> list[Piece | Path]:
        pieces: list[Piece | Path] = []
        held = 0
        for piece in map(self._piece, map(Block.counted, blocks)):
            held += sum(array.nbytes for array in piece)
            if self.folder and held > HELD_BYTES:
                with (path := self.folder / uuid4().hex).open("wb") as file:
                    for array in piece:
                        np.save(file, array)
                pieces.append(path)
            else:
                pieces.append(piece)
        return pieces

    def _piece(self, block: Block) -> Piece:
        starts = np.empty((len(self.labels), len(block)), np.uint32)
        for chain, known in enumerate(self.labels):
            codes = known.find(group_column(self.task, known.role, block), block)
            block.require(codes >= 0, f"the data changed during the fit: {known.role} is new")
            starts[chain] = self.offsets[chain] + codes * self.sizes[chain]
        values = np.empty((len(block), 0))
        if len(self.features):
            values = dense(select_columns(block.X, self.features)) - self.centre
        return Piece(starts, values, np.empty(0) if block.weight is None else block.weights)


def _product(
    layout: tuple[np.ndarray, np.ndarray],
    chains: tuple[int, ...],
    table: np.ndarray,
    wanted: slice,
    pieces: list[Piece | Path],
) -> np.ndarray:
    out, aligned = aligned_zeros(*table.shape), aligned_zeros(*table.shape)
    aligned[:] = table
    for piece in pieces:
        if isinstance(piece, Path):
            with LOADING_ARRAYS, piece.open("rb") as file:
                piece = Piece(*(np.load(file) for _ in Piece._fields))
        starts, values, weight = map(frozen, piece)
        _add_product(starts, values, weight, *layout, chains, aligned, out)
    return out[wanted]


@kernel
def _add_product(
    starts: np.ndarray,
    values: np.ndarray,
    weight: np.ndarray,
    columns: np.ndarray,
    bounds: np.ndarray,
    chains: Any,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    first_read, last_read, first_write, last_write = chains
    fitted = aligned_zeros(STRIP, PANEL)
    for top in range(0, len(values), STRIP):
        rows = slice(top, top + STRIP)
        for j in range(0, table.shape[1], PANEL):
            for chain in range(first_read, last_read):
                own = columns[bounds[chain] : bounds[chain + 1]]
                _read(starts[chain, rows], values[rows], own, table, j, chain > first_read, fitted)
            for row, share in enumerate(weight[rows]):
                for lane in (0, LANES):
                    store(fitted, row, lane, ALL, load(fitted, row, lane, ALL) * share)
            for chain in range(first_write, last_write):
                own = columns[bounds[chain] : bounds[chain + 1]]
                _write(starts[chain, rows], values[rows], own, fitted, j, out)


@inlined
def _read(
    starts: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    table: np.ndarray,
    j: int,
    adds: bool,
    fitted: np.ndarray,
) -> None:
    """Each row's slopes times its values, and its intercept, which comes after them."""
    slopes = len(columns)
    for row in range(len(starts)):
        at = np.intp(starts[row])
        near, far = load(table, at + slopes, j, ALL), load(table, at + slopes, j + LANES, ALL)
        if adds:
            near, far = near + load(fitted, row, 0, ALL), far + load(fitted, row, LANES, ALL)
        for k in range(slopes):
            near += load(table, at + k, j, ALL) * values[row, columns[k]]
            far += load(table, at + k, j + LANES, ALL) * values[row, columns[k]]
        store(fitted, row, 0, ALL, near)
        store(fitted, row, LANES, ALL, far)


@inlined
def _write(
    starts: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    fitted: np.ndarray,
    j: int,
    out: np.ndarray,
) -> None:
    slopes = len(columns)
    for row in range(len(starts)):
        at, near, far = (
            np.intp(starts[row]),
            load(fitted, row, 0, ALL),
            load(fitted, row, LANES, ALL),
        )
        for k in range(slopes):
            _add(out, at + k, j, near * values[row, columns[k]], far * values[row, columns[k]])
        _add(out, at + slopes, j, near, far)


@inlined
def _add(out: np.ndarray, row: Any, j: int, near: Vector, far: Vector) -> None:
    near, far = near + load(out, row, j, ALL), far + load(out, row, j + LANES, ALL)
    store(out, row, j, ALL, near)
    store(out, row, j + LANES, ALL, far)

"""The moments of groups of rows, without labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from mtl_dask.core.limits import require_memory
from mtl_dask.core.threads import even_slices, thread_count, thread_map
from mtl_dask.kernels.compilation import frozen, kernel
from mtl_dask.kernels.vectors import ALL, LANES, first_lanes, load, prefetch, store


def packed_size(width: int) -> int:
    return width * (width + 1) // 2


@lru_cache(maxsize=4)
def packed_positions(width: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its packed lower triangle."""
    index = np.arange(width)
    row = np.maximum.outer(index, index)
    return frozen(row * (row + 1) // 2 + np.minimum.outer(index, index))


def pack(matrices: np.ndarray) -> np.ndarray:
    return matrices[..., np.tri(matrices.shape[-1], dtype=bool)]


@dataclass(frozen=True)
class Cells:
    """For each cell of rows v with weights c: Σc, the mean, and Σ c (v − mean)(v − mean)ᵀ."""

    weight: np.ndarray
    mean: np.ndarray
    #: Packed lower triangles, one per row.
    scatter: np.ndarray

    @classmethod
    def zeros(cls, count: int, width: int) -> Self:
        return cls(np.zeros(count), np.zeros((count, width)), np.zeros((count, packed_size(width))))

    @classmethod
    def merge(cls, parts: Sequence["Cells"]) -> Self:
        """Add up parts that have the same cells."""
        merged = cls.zeros(len(parts[0]), parts[0].width)
        for part in parts:
            merged.add(part, np.arange(len(merged)))
        return merged

    @staticmethod
    def projected_bytes(count: int, width: int) -> int:
        return 8 * count * (1 + width + packed_size(width))

    @classmethod
    def require_room(cls, count: int, width: int, features: int, copies: int) -> None:
        require_memory(
            copies * cls.projected_bytes(count, width),
            f"The moments of {features:,} features in {count:,} cell(s)",
            "Use fewer features or a map that reduces them, or share many tasks over a cluster.",
        )

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, cells: slice | np.ndarray) -> Self:
        return type(self)(self.weight[cells], self.mean[cells], self.scatter[cells])

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.weight, self.mean, self.scatter

    @property
    def nbytes(self) -> int:
        return self.projected_bytes(len(self), self.width)

    @property
    def width(self) -> int:
        return int(self.mean.shape[1])

    def matrices(self, columns: np.ndarray | None = None) -> np.ndarray:
        """The scatter as full symmetric matrices, over all columns or the given ones."""
        positions = packed_positions(self.width)
        if columns is not None:
            positions = positions[np.ix_(columns, columns)]
        return self.scatter.take(positions, axis=1)

    def squares(self) -> np.ndarray:
        """The diagonal of each scatter matrix."""
        index = np.arange(self.width)
        return self.scatter.take(index * (index + 3) // 2, axis=1)

    def overall_mean(self) -> np.ndarray:
        return self.weight @ self.mean / self.weight.sum()

    def add(self, other: "Cells", target: np.ndarray, factor: np.ndarray | None = None) -> None:
        """Add other's cell i to our cell target[i], in place; a negative target leaves it out."""
        factor = np.ones(len(other)) if factor is None else factor
        weight, mean, scatter = map(frozen, other.arrays)

        def add_to(cells: slice) -> None:
            inside = np.where(target < cells.stop, target - cells.start, -1)
            _add_cells(
                weight, mean, scatter, frozen(factor), frozen(inside, np.int64), *self[cells].arrays
            )

        # Each thread writes cells of its own, so the order of the sums stays the same.
        thread_map(add_to, even_slices(len(self), thread_count() if other.nbytes > 2**23 else 1))

    def grouped(self, target: np.ndarray, count: int, factor: np.ndarray | None = None) -> "Cells":
        """The `count` cells that result from adding cell i to target[i]."""
        groups = Cells.zeros(count, self.width)
        groups.add(self, target, factor)
        return groups

    def pooled(self) -> "Cells":
        """All rows as one cell."""
        return self.grouped(np.zeros(len(self), np.int64), 1)

    def select(self, columns: np.ndarray) -> Self:
        """The moments of some of the columns, in the given order."""
        positions = pack(packed_positions(self.width)[np.ix_(columns, columns)])
        return type(self)(self.weight, self.mean[:, columns], self.scatter.take(positions, axis=1))

    def transformed(self, matrix: np.ndarray) -> Self:
        """The moments of the rows v @ matrix."""
        scatter = pack(matrix.T @ self.matrices() @ matrix)
        return type(self)(self.weight, self.mean @ matrix, scatter)

    def with_constants(self, values: np.ndarray) -> Self:
        """Append columns that are constant within each cell."""
        mean = np.hstack([self.mean, values])
        extra = packed_size(mean.shape[1]) - self.scatter.shape[1]
        return type(self)(self.weight, mean, np.pad(self.scatter, ((0, 0), (0, extra))))


@kernel
def _add_cells(
    new_weight: np.ndarray,
    new_mean: np.ndarray,
    new_scatter: np.ndarray,
    factor: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> None:
    """Add each new cell, its weights times `factor`, to its target (Chan's pairwise update)."""
    width, size, chosen = mean.shape[1], scatter.shape[1], np.flatnonzero(target >= 0)
    gap, outer = np.zeros((1, width + LANES)), np.zeros((1, size + LANES))
    for position, new in enumerate(chosen):
        cell, added = target[new], new_weight[new] * factor[new]
        if added == 0:
            continue
        share = added / (weight[cell] + added)
        spread, following = weight[cell] * share, chosen[min(position + 2, len(chosen) - 1)]
        weight[cell] += added
        for j in range(width):
            gap[0, j] = new_mean[new, j] - mean[cell, j]
            mean[cell, j] += share * gap[0, j]
        for i in range(width * (spread > 0)):
            # What spills past the diagonal is overwritten by the next row.
            for j in range(0, i + 1, LANES):
                store(outer, 0, i * (i + 1) // 2 + j, ALL, load(gap, 0, j, ALL) * gap[0, i])
        for at in range(0, size, LANES):
            prefetch(new_scatter, following, 8 * at)
            prefetch(scatter, target[following], 8 * at)
            lanes = first_lanes(size - at)
            gain = (
                load(new_scatter, new, at, lanes) * factor[new] + load(outer, 0, at, ALL) * spread
            )
            store(scatter, cell, at, lanes, load(scatter, cell, at, lanes) + gain)

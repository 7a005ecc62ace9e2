"""The moments of groups of rows, without labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import isqrt
from typing import Self

import numpy as np

from mtl_dask.core.limits import require_memory
from mtl_dask.core.threads import even_slices, thread_count, thread_map
from mtl_dask.kernels.compilation import frozen, kernel, summing_kernel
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
    #: Packed lower triangles, one per row, less their first `omitted` rows.
    scatter: np.ndarray

    @classmethod
    def zeros(cls, count: int, width: int, omitted: int = 0) -> Self:
        size = packed_size(width) - packed_size(omitted)
        return cls(np.zeros(count), np.zeros((count, width)), np.zeros((count, size)))

    @classmethod
    def merge(cls, parts: Sequence["Cells"]) -> Self:
        """Add up parts that have the same cells."""
        merged = cls.zeros(len(parts[0]), parts[0].width, parts[0].omitted)
        for part in parts:
            merged.add(part, np.arange(len(merged)))
        return merged

    @staticmethod
    def projected_bytes(count: int, width: int, omitted: int = 0) -> int:
        return 8 * count * (1 + width + packed_size(width) - packed_size(omitted))

    @classmethod
    def require_room(
        cls, count: int, width: int, features: int, copies: int, omitted: int = 0
    ) -> None:
        require_memory(
            copies * cls.projected_bytes(count, width, omitted),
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
        return self.projected_bytes(len(self), self.width, self.omitted)

    @property
    def width(self) -> int:
        return int(self.mean.shape[1])

    @property
    def omitted(self) -> int:
        """The leading columns whose products with each other are not kept, and read as zero."""
        return isqrt(2 * (packed_size(self.width) - self.scatter.shape[1]))

    @property
    def positions(self) -> np.ndarray:
        """Where each pair of columns lies in a row of `scatter`; negative if it is omitted."""
        return packed_positions(self.width) - packed_size(self.omitted)

    def matrices(self, columns: np.ndarray | None = None) -> np.ndarray:
        """The scatter as full symmetric matrices, over all columns or the given ones."""
        positions = self.positions
        return self._entries(positions if columns is None else positions[np.ix_(columns, columns)])

    def squares(self) -> np.ndarray:
        """The diagonal of each scatter matrix."""
        index = np.arange(self.width)
        return self._entries(index * (index + 3) // 2 - packed_size(self.omitted))

    def _entries(self, positions: np.ndarray) -> np.ndarray:
        entries = self.scatter.take(np.maximum(positions, 0), axis=1)
        return entries * (positions >= 0) if self.omitted else entries

    def quadratic_forms(self, vectors: np.ndarray) -> np.ndarray:
        """vᵀ S v for each cell's own vector."""
        forms = np.empty(len(self))
        _quadratic_forms(frozen(self.scatter), frozen(vectors), self.omitted, forms)
        return forms

    def overall_mean(self) -> np.ndarray:
        return self.weight @ self.mean / self.weight.sum()

    def add(self, other: "Cells", target: np.ndarray, factor: np.ndarray | None = None) -> None:
        """Add other's cell i to our cell target[i], in place; a negative target leaves it out."""
        factor = np.ones(len(other)) if factor is None else factor
        weight, mean, scatter = map(frozen, other.arrays)

        def add_to(cells: slice) -> None:
            _add_cells(
                weight,
                mean,
                scatter,
                frozen(factor),
                np.flatnonzero((cells.start <= target) & (target < cells.stop)),
                frozen(target - cells.start, np.int64),
                self.omitted,
                *self[cells].arrays,
            )

        # Each thread writes cells of its own, so the order of the sums stays the same.
        thread_map(add_to, even_slices(len(self), thread_count() if other.nbytes > 2**23 else 1))

    def grouped(self, target: np.ndarray, count: int, factor: np.ndarray | None = None) -> "Cells":
        """The `count` cells that result from adding cell i to target[i]."""
        groups = Cells.zeros(count, self.width, self.omitted)
        groups.add(self, target, factor)
        return groups

    def pooled(self) -> "Cells":
        """All rows as one cell."""
        if not (total := self.weight.sum()):
            return Cells.zeros(1, self.width, self.omitted)
        # About the heaviest cell first, so that a column which never varies gets no scatter.
        anchor = self.mean[self.weight.argmax()]
        gaps = self.mean - anchor
        gaps -= (shift := self.weight @ gaps / total)
        first, scatter = self.omitted, np.ones(len(self)) @ self.scatter
        if len(self) > 1:
            scatter += ((gaps[:, first:].T * self.weight) @ gaps)[
                np.tri(self.width - first, self.width, first, bool)
            ]
        return Cells(np.array([total]), (anchor + shift)[None], scatter[None])

    def select(self, columns: np.ndarray) -> Self:
        """The moments of some of the columns, in the given order."""
        positions = pack(self.positions[np.ix_(columns, columns)])
        return type(self)(self.weight, self.mean[:, columns], self._entries(positions))

    def leading(self, width: int) -> Self:
        """The moments of the first columns."""
        size = packed_size(width) - packed_size(self.omitted)
        return type(self)(self.weight, self.mean[:, :width], self.scatter[:, :size])

    def transformed(self, matrix: np.ndarray, omitted: int = 0) -> Self:
        """The moments of the rows v @ matrix. Omitted columns may only reach omitted ones."""
        scatter = pack(matrix.T @ self.matrices() @ matrix)[:, packed_size(omitted) :]
        return type(self)(self.weight, self.mean @ matrix, scatter)

    def with_constants(self, values: np.ndarray) -> Self:
        """Append columns that are constant within each cell."""
        mean = np.hstack([self.mean, values])
        extra = packed_size(mean.shape[1]) - packed_size(self.width)
        return type(self)(self.weight, mean, np.pad(self.scatter, ((0, 0), (0, extra))))


@kernel
def _add_cells(
    new_weight: np.ndarray,
    new_mean: np.ndarray,
    new_scatter: np.ndarray,
    factor: np.ndarray,
    chosen: np.ndarray,
    target: np.ndarray,
    omitted: int,
    weight: np.ndarray,
    mean: np.ndarray,
    scatter: np.ndarray,
) -> None:
    """Add each chosen new cell, its weights times `factor`, to its target (Chan's update)."""
    width, size = mean.shape[1], scatter.shape[1]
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
        for i in range(omitted, width * (spread > 0)):
            # What spills past the diagonal is overwritten by the next row.
            start = (i * (i + 1) - omitted * (omitted + 1)) // 2
            for j in range(0, i + 1, LANES):
                store(outer, 0, start + j, ALL, load(gap, 0, j, ALL) * gap[0, i])
        for at in range(0, size, LANES):
            prefetch(new_scatter, following, 8 * at)
            prefetch(scatter, target[following], 8 * at)
            lanes = first_lanes(size - at)
            gain = (
                load(new_scatter, new, at, lanes) * factor[new] + load(outer, 0, at, ALL) * spread
            )
            store(scatter, cell, at, lanes, load(scatter, cell, at, lanes) + gain)


@summing_kernel
def _quadratic_forms(
    scatter: np.ndarray, vectors: np.ndarray, omitted: int, out: np.ndarray
) -> None:
    for cell in range(len(out)):
        total, start, packed, vector = 0.0, np.uint64(0), scatter[cell], vectors[cell]
        for i in range(omitted, len(vector)):
            below = 0.0
            for j in range(np.uint64(i)):
                below += packed[start + j] * vector[j]
            total += vector[i] * (2 * below + packed[start + np.uint64(i)] * vector[i])
            start += np.uint64(i + 1)
        out[cell] = total

"""Rows around known coefficients, written chunk by chunk straight into zarr."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import dask
import numpy as np
import zarr
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from zarr.codecs import Crc32cCodec

from mtl_dask.core.limits import require_memory
from mtl_dask.core.settings import Section
from mtl_dask.errors import SettingsError, StorageError
from mtl_dask.io.dataset import Dataset
from mtl_dask.storage.folder import Folder, Location

#: The entries in a chunk of X: 16 MB.
CHUNK_ENTRIES = 4_000_000


@dataclass(frozen=True, eq=False)
class Generated:
    """The rows, and the truth behind them: (tasks, features) arrays with coef = shared + own."""

    data: Dataset
    #: The mean model, or the block part B.
    shared: np.ndarray = field(repr=False)
    #: Each task's deviation, or the sparse part S.
    own: np.ndarray = field(repr=False)

    @property
    def coef(self) -> np.ndarray:
        return self.shared + self.own


class _Recipe(Section):
    rows: PositiveInt
    features: PositiveInt
    tasks: PositiveInt
    structure: Literal["mean", "dirty"]
    spread: NonNegativeFloat
    support: PositiveInt | None
    overlap: Annotated[float, Field(ge=0, le=1)]
    noise: NonNegativeFloat
    classes: bool
    seed: NonNegativeInt

    @property
    def chunk_rows(self) -> int:
        return min(self.rows, max(1, CHUNK_ENTRIES // self.features))

    def parts(self) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng([self.seed, 0]), (self.tasks, self.features)
        require_memory(32 * self.tasks * self.features, "The coefficients", "Use fewer tasks.")
        if self.structure == "mean":
            mean = np.broadcast_to(rng.standard_normal(self.features), shape)
            return mean, self.spread * rng.standard_normal(shape)
        support = self.support or max(1, self.features // 10)
        if support > self.features:
            raise SettingsError(f"support is {support}, but there are {self.features} features")
        order, common = rng.permutation(self.features), round(self.overlap * support)
        block, sparse, others = np.zeros(shape), np.zeros(shape), order[common:]
        block[:, order[:common]] = rng.choice([-1.0, 1.0], common)
        # Dealt in turn, so that no two tasks get the same one until the features run out.
        dealt = np.resize(others, (self.tasks, support - common))
        np.put_along_axis(sparse, dealt, rng.choice([-1.0, 1.0], dealt.shape), axis=1)
        return block, sparse

    def write_chunk(self, folder: Folder, coef: np.ndarray, start: int) -> None:
        rng = np.random.default_rng([self.seed, 1, start])
        rows = min(self.chunk_rows, self.rows - start)
        X = rng.standard_normal((rows, self.features), np.float32)
        task = rng.permutation(np.arange(start, start + rows) % self.tasks)
        y = np.einsum("ij,ij->i", X, coef[task]) + self.noise * rng.standard_normal(rows)
        for name, values in {"X": X, "y": y > 0 if self.classes else y, "task": task}.items():
            array = zarr.open_array((folder / name).zarr_store(read_only=False), mode="r+")
            array[start : start + rows] = values


def make_tasks(
    location: Location,
    rows: int = 100_000,
    features: int = 16,
    tasks: int = 100,
    *,
    structure: str = "mean",
    spread: float = 0.3,
    support: int | None = None,
    overlap: float = 0.7,
    noise: float = 1.0,
    classes: bool = False,
    seed: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> Generated:
    """Write standard normal X, shuffled tasks of equal size, and y, to a new zarr group.

    It runs on the current Dask client, else on threads, and holds one chunk per thread.

    Parameters
    ----------
    structure : "mean" gives each task a standard normal model plus deviations of size `spread`.
        "dirty" gives each `support` weights of ±1 (by default on a tenth of the features), of
        which the share `overlap` is common to all tasks.
    noise : the standard deviation of what is added to x·coef.
    classes : make y 1 where that sum is positive, else 0.
    """
    given = locals()
    recipe = _Recipe.checked({name: given[name] for name in _Recipe.model_fields})
    folder = Folder.at(location, storage_options)
    if folder.children() or folder.is_file():
        raise StorageError(f"{folder} is not empty: give a new folder")
    shared, own = recipe.parts()
    layout = {"X": ((features,), "f4"), "y": ((), "i1" if classes else "f4"), "task": ((), "i4")}
    for name, (columns, dtype) in layout.items():
        zarr.create_array(
            (folder / name).zarr_store(read_only=False),
            shape=(recipe.rows, *columns),
            chunks=(recipe.chunk_rows, *columns),
            dtype=dtype,
            compressors=Crc32cCodec(),
        )
    write, coef = dask.delayed(recipe.write_chunk), dask.delayed((shared + own).astype("f4"))
    place = dask.delayed(folder, traverse=False)
    dask.compute([write(place, coef, start) for start in range(0, recipe.rows, recipe.chunk_rows)])
    # Last, so that a run that was cut short leaves nothing that opens.
    zarr.create_group(folder.zarr_store(read_only=False))
    return Generated(Dataset.open(folder), shared, own)

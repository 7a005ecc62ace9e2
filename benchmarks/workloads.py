"""Generated data: float32 rows around a shared model, with task ids shuffled."""

from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from mtl_dask.core.threads import thread_map


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    features: int
    tasks: int
    #: Task sizes fall off as a power of their rank; 1 makes them equal.
    skew: float = 1.0

    def sized(self, rows):
        return replace(self, rows=int(rows))

    def __str__(self):
        return f"{self.name}, {self.rows / 1e6:g}M"

    @property
    def chunk_rows(self):
        """Chunks of X hold 16 MB."""
        return 4_000_000 // self.features

    def slopes(self):
        rng = np.random.default_rng(0)
        shared = rng.standard_normal(self.features, np.float32)
        return shared + 0.3 * rng.standard_normal((self.tasks, self.features), np.float32)

    def chunks(self):
        """A function from a chunk's first row to its X, y and task."""
        slopes = self.slopes()

        def chunk(start):
            rng, rows = np.random.default_rng([1, start]), min(self.chunk_rows, self.rows - start)
            X = rng.standard_normal((rows, self.features), np.float32)
            task = (rng.random(rows) ** self.skew * self.tasks).astype(np.int32)
            return X, np.einsum("ij,ij->i", X, slopes[task]) + rng.standard_normal(rows, "f4"), task

        return chunk

    def arrays(self):
        chunks = thread_map(self.chunks(), range(0, self.rows, self.chunk_rows))
        return tuple(map(np.concatenate, zip(*chunks, strict=True)))

    def zarr(self, folder, compressed=False):
        """The path of a group with X, y and task, checksummed or in zarr's default zstd."""
        path = folder / f"{self.name}-{self.rows}{'-zstd' * compressed}.zarr"
        group = zarr.open_group(path, mode="a")
        if group.attrs.get("complete"):
            return path
        arrays = [
            group.create_array(
                name,
                shape=(self.rows, *columns),
                chunks=(self.chunk_rows, *columns),
                dtype=dtype,
                compressors="auto" if compressed else Crc32cCodec(),
                overwrite=True,
            )
            for name, columns, dtype in [
                ("X", [self.features], "f4"),
                ("y", [], "f4"),
                ("task", [], "i4"),
            ]
        ]
        chunk = self.chunks()

        def write(start):
            for array, values in zip(arrays, chunk(start), strict=True):
                array[start : start + len(values)] = values

        thread_map(write, range(0, self.rows, self.chunk_rows))
        group.attrs["complete"] = True
        return path


@contextmanager
def local_cluster(workers, memory_limit="auto"):
    """Worker processes of one thread each, on loopback."""
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=workers, memory_limit=memory_limit, **options) as client:
        yield client


TALL = Workload("tall", 4_000_000, 64, 200)
MANY = Workload("many", 4_000_000, 16, 50_000)
HUGE = Workload("huge", 120_000_000, 64, 200)
MILLION = Workload("million", 50_000_000, 16, 1_000_000, skew=2.0)

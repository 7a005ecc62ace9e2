"""Products of many small matrices, for which NumPy's overhead exceeds the arithmetic."""

import numpy as np

from mtl_dask.kernels.compilation import kernel
from mtl_dask.kernels.vectors import LANES, first_lanes, load, store


@kernel
def add_products(
    left: np.ndarray, first: int, right: np.ndarray, factor: float, out: np.ndarray
) -> None:
    """out += factor × left[:, :, first:] @ right, with as many of left's columns as are needed."""
    count, inner, width = right.shape
    rows, sums = right.reshape(-1, width), out.reshape(-1, width)
    for t in range(count):
        for i in range(out.shape[1]):
            row, factors = t * out.shape[1] + i, left[t, i, first:]
            for j in range(0, width, 2 * LANES):
                near, far = first_lanes(width - j), first_lanes(width - j - LANES)
                a, b = load(sums, row, j, near), load(sums, row, j + LANES, far)
                for k in range(inner):
                    scale = factor * factors[np.uintp(k)]
                    a += load(rows, t * inner + k, j, near) * scale
                    b += load(rows, t * inner + k, j + LANES, far) * scale
                store(sums, row, j, near, a)
                store(sums, row, j + LANES, far, b)

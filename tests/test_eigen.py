"""The batched eigensolver against LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtl_dask.kernels.eigen import eigh


@pytest.mark.parametrize("size", [1, 2, 5, 17, 64, 65])
def test_values_and_vectors_of_hard_matrices(size):
    rng = np.random.default_rng(size)
    full, indicators = rng.normal(size=(99, size)), np.eye(size)[np.arange(3 * size) % size]
    graded, rank_two = full * np.geomspace(1, 1e-9, size), full[:2]
    designs = [full, indicators, indicators + 1, graded, rank_two, 0 * full, 1e100 * full]
    matrices = np.array([X.T @ X for X in designs])
    values, vectors = eigh(matrices)
    for matrix, own, rows in zip(matrices, values, vectors, strict=True):
        error = 1e-13 * np.linalg.norm(matrix, 2)
        assert_allclose(np.sort(own), np.linalg.eigvalsh(matrix), 0, error)
        assert_allclose(rows.T * own @ rows, matrix, 0, error)
        assert_allclose(rows @ rows.T, np.eye(size), 0, 1e-13)

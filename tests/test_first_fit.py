"""The kernels that are compiled ahead are those that a fit needs, and only the first fit waits."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.kernels import compilation
from mtl_dask.kernels.ahead import expected_kernels
from tests.clusters import command
from tests.oracles import assert_same, make_tasks


def test_a_default_fit_uses_each_kernel_that_is_compiled_ahead(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(3000, 30))).add_prefix("x")
    rows["task"] = rng.integers(50, size=len(rows))
    rows["y"] = rows.x0**2 + rng.normal(size=50)[rows.task] * rows.x1 + rng.normal(size=len(rows))
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    command("fit", path, "--task", "task", "--target", "y", "--out", tmp_path / "model")
    for kernel, types in expected_kernels():
        assert types in kernel.signatures, f"update {kernel.__name__} in kernels/ahead.txt"


def test_compiling_ahead_ends_once_the_cache_is_filled(tmp_path):
    script = (
        "from mtl_dask.kernels import ahead; ahead.CPU_COUNT = 1\n"
        "print(ahead.compile_ahead()); ahead.aligned_zeros(1, 1); print(ahead.compile_ahead())"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"True\nFalse\n"


def test_strided_rows_give_the_same_model_whether_or_not_they_are_copied(monkeypatch):
    X, y, task = make_tasks(0)
    X = np.hstack([X, X * np.nan])[:, : X.shape[1]]
    copied = MultiTaskPSVR(nu=1, lam=1).fit(Dataset.from_arrays(X, y, task))
    monkeypatch.setattr(compilation, "_COPIED_BYTES", 0)
    assert not compilation.frozen_rows(X).flags.contiguous
    assert_same(MultiTaskPSVR(nu=1, lam=1).fit(Dataset.from_arrays(X, y, task)), copied, 1e-12)

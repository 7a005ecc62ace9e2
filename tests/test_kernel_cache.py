"""Cached machine code follows the sources, and a kernel runs where nothing can be cached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mtl_dask

SOURCES = {
    "__init__": "",
    "constants": "SCALE = 2",
    "inner": "from mtl_dask.kernels.compilation import inlined\n"
    "@inlined\ndef shift(x): return x + 1",
    "middle": "from mtl_dask import inner\nfrom mtl_dask.kernels.compilation import kernel\n"
    "@kernel\ndef shifted(x): return inner.shift(x)",
    "outer": "from mtl_dask.constants import SCALE\nfrom mtl_dask.middle import shifted\n"
    "from mtl_dask.kernels.compilation import kernel\n"
    "@kernel\ndef scaled(x): return SCALE * shifted(x)",
}
CALL = "from mtl_dask.outer import scaled; print(scaled(10), len(scaled.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    """The real decorators, around kernels that compile in a moment."""
    root = tmp_path / "mtl_dask"
    kernels = Path(mtl_dask.__file__).with_name("kernels")
    shutil.copytree(kernels, root / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in SOURCES.items():
        (root / f"{name}.py").write_text(text)
    return root


def result_and_hits(package, **variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    output = subprocess.check_output(
        [sys.executable, "-B", "-c", CALL], cwd=package.parent, env=kept | variables
    )
    return tuple(map(int, output.split()))


def test_a_kernel_is_compiled_again_only_when_what_it_uses_changes(package):
    assert result_and_hits(package) == (22, 0)
    (package / "constants.py").write_text("SCALE = 2\nUNUSED = 1")
    assert result_and_hits(package) == (22, 1)
    (package / "inner.py").write_text(SOURCES["inner"].replace("+ 1", "+ 5"))
    assert result_and_hits(package) == (30, 0)
    (package / "constants.py").write_text("SCALE = 3")
    assert result_and_hits(package) == (45, 0)


def test_kernels_run_with_no_writable_cache(package):
    # A file in the folder's place stops root as well.
    (package / "__pycache__").touch()
    assert result_and_hits(package, HOME=os.devnull) == (22, 0)

"""After installing, a second process compiles the kernels that the first fit is about to need.

It takes them from the last to the first, so that it meets the fit wherever that has got to.
"""

import atexit
import gc
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from numba.core.sigutils import normalize_signature

from mtl_dask.kernels.cache import awaits_compiling
from mtl_dask.kernels.vectors import aligned_zeros


def compile_ahead() -> bool:
    """Start that process if nothing has been fitted yet, and say whether that is so."""
    # Nearly every fit compiles this one, and importing it needs no other library.
    if not awaits_compiling(aligned_zeros):
        return False
    if CPU_COUNT > 1:
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen([sys.executable, "-P", "-m", __name__], **quiet)
        atexit.register(process.wait)
        atexit.register(process.kill)
    return True


def expected_kernels() -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each with the types of its arguments, the last to be needed first."""
    for line in reversed(Path(__file__).with_suffix(".txt").read_text().splitlines()):
        name, signature = line.split(" ", 1)
        yield pkgutil.resolve_name(name), normalize_signature(signature)[0]


if __name__ == "__main__":
    gc.disable()
    for dispatcher, types in expected_kernels():
        dispatcher.compile(types)

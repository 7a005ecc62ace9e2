"""The memory that SLURM, systemd or a container allows this process.

Dask looks only at the root control group, which is the process's own only in a container.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MIB = 2**20


def memory_quotas(root: Path = Path("/")) -> list[int]:
    """Every limit that applies, in bytes."""
    return [quota for quota in (*_of_control_groups(root), *_of_slurm()) if quota > 0]


def _of_control_groups(root: Path) -> Iterator[int]:
    for limit in _limit_files(root):
        # A group may have no such file, or "max" in it.
        with suppress(OSError, ValueError):
            yield int(limit.read_text())


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's group and each one above it, in either version of cgroups."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            if not controllers:
                yield from (mount / each / name for name in ("memory.max", "memory.high"))
            elif "memory" in controllers.split(","):
                yield mount / controllers / each / "memory.limit_in_bytes"


def _of_slurm() -> Iterator[int]:
    """Some sites enforce these by polling, with no control group."""
    with suppress(KeyError, ValueError):
        yield _MIB * int(os.environ["SLURM_MEM_PER_NODE"])
    with suppress(KeyError, ValueError):
        yield _MIB * int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"])

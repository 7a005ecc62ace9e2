"""Memory is projected before it is taken, so that what cannot fit is refused at once."""

from dask.utils import format_bytes

from mtl_dask.core.memory_quota import memory_quotas
from mtl_dask.errors import LimitError


def machine_memory() -> int:
    """The bytes that this process and its children may use together."""
    from distributed.system import MEMORY_LIMIT

    return min([MEMORY_LIMIT, *memory_quotas()])


def memory_limit() -> int:
    """The bytes that may be used: one thread's share of a Dask worker, else the machine's."""
    from distributed import Worker

    workers = [worker for worker in Worker._instances if worker.status.name != "closed"]
    limits = [(w.memory_manager.memory_limit or 0) / w.state.nthreads for w in workers]
    return int(min([machine_memory(), *filter(None, limits)]))


def require_memory(needed: float, what: str, remedy: str) -> None:
    # Anything this small fits, and asking would import distributed.
    if needed > 2**27 and needed > (limit := memory_limit()):
        raise LimitError(
            f"{what} would need {format_bytes(int(needed))} of memory, "
            f"but {format_bytes(limit)} is available. {remedy}"
        )

"""Make a cluster the current one."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def connected(address: str) -> Iterator[None]:
    from distributed import Client

    with Client(address) as client:
        client.wait_for_workers(1, timeout=60)
        yield

"""Make a cluster the current one, for as long as it is fit to work on."""

import asyncio
import json
import ssl
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, KilledWorker
from distributed.comm import connect
from distributed.security import Security
from distributed.versions import VersionMismatchWarning

from mtl_dask.cluster.checks import Places, check_nodes
from mtl_dask.cluster.settings import ClusterSettings, is_scheduler_file
from mtl_dask.cluster.starting import started
from mtl_dask.cluster.watching import watching
from mtl_dask.engine.waiting import RECOVERY_TIMEOUT, PauseTimer
from mtl_dask.errors import ClusterError, MtlDaskError, first_line

WATCH_SECONDS = 1.0
_POLL_SECONDS = 0.05


@contextmanager
def connected(settings: ClusterSettings, places: Places, *, drives: bool = False) -> Iterator[Any]:
    """A client of a cluster whose nodes have been checked. For the main thread only.

    Dask would wait for ever without workers that can work. Here the block ends with a
    `ClusterError`, as it does if the scheduler is lost or an unfit worker joins.
    """
    with ExitStack() as stack:
        if settings.address:
            target = _address(settings)
            _require_answer(target, settings.timeout("connect"))
        else:
            target = stack.enter_context(started(settings))
        client = stack.enter_context(_client(target))
        # Else the rest of the run would move to this machine's threads once the client closed.
        stack.enter_context(dask.config.set(scheduler=client))
        stack.enter_context(dask.config.set({RECOVERY_TIMEOUT: settings.timeout("recovery")}))
        health = _Health(client, settings, places)
        try:
            health.wait_for_first_worker(drives)
            with watching(health.look, WATCH_SECONDS):
                yield client
        except Exception as error:
            if not isinstance(error, MtlDaskError):
                health.explain(error)
            raise


class _Health:
    def __init__(self, client: Any, settings: ClusterSettings, places: Places) -> None:
        self._client, self._settings, self._places = client, settings, places
        self._scheduler = f"the scheduler at {client.scheduler.address}"
        self._stream = client.scheduler_comm
        self._checked: set[str] = set()
        self._had_workers, self._pauses = time.monotonic(), PauseTimer(client)
        # An adaptive cluster starts a worker only for a task, and keeps one that holds a result.
        self._demand = client.submit(int, pure=False)

    def wait_for_first_worker(self, drives: bool) -> None:
        while not (workers := self._workers("worker", "has had no worker for")):
            time.sleep(_POLL_SECONDS)
        check_nodes(self._client, workers, self._places, drives=drives)
        self._checked.update(workers)

    def look(self) -> None:
        workers = self._workers("recovery", "lost all its workers, and none has come in")
        check_nodes(self._client, sorted(set(workers) - self._checked), self._places)
        self._checked.update(workers)

    def explain(self, error: Exception) -> None:
        """Raise the cause of an error, if it lies with the cluster."""
        self.look()
        if isinstance(error, KilledWorker):
            raise ClusterError(
                f"{error.allowed_failures + 1} worker(s) died on one task, the last being "
                f"{error.last_worker.address}. Their logs say why, which is most often memory"
            ) from error

    def _workers(self, timeout: str, lack: str) -> list[str]:
        limit = self._settings.timeout("recovery")
        try:
            # A client that has reconnected has lost its futures all the same.
            if self._client.scheduler_comm is not self._stream or self._stream.closed():
                raise ConnectionError
            workers = list(self._client.nthreads(callback_timeout=limit))
            self._pauses.check()
        except TimeoutError:
            raise ClusterError(f"{self._scheduler} has not answered for {limit:g} s") from None
        except OSError:
            raise ClusterError(f"the connection to {self._scheduler} was lost") from None
        if workers:
            self._had_workers = time.monotonic()
        elif time.monotonic() - self._had_workers > (seconds := self._settings.timeout(timeout)):
            remedy = f"start one, or raise cluster.{timeout}_timeout"
            raise ClusterError(f"{self._scheduler} {lack} {seconds:g} s: {remedy}")
        return workers


def _address(settings: ClusterSettings) -> str:
    """A client would wait for ever for a scheduler file."""
    address, seconds = str(settings.address), settings.timeout("connect")
    deadline = time.monotonic() + seconds
    while is_scheduler_file(address):
        try:
            return str(json.loads(Path(address).read_bytes())["address"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            if time.monotonic() > deadline:
                problem = f"there is no scheduler file at {address} after {seconds:g} s"
                raise ClusterError(f"{problem}; an address looks like tls://HOST:8786") from None
            time.sleep(_POLL_SECONDS)
    return address


def _require_answer(address: str, seconds: float) -> None:
    """A client would wait for ever on a port that is open and silent, such as a dashboard's."""
    tls = "distributed.comm.tls"
    for key in ("ca-file", "client.cert"):
        if address.startswith("tls://") and not dask.config.get(f"{tls}.{key}"):
            raise ClusterError(f"{address} needs a certificate: set Dask's {tls}.{key}")

    async def handshake() -> None:
        arguments = Security().get_connection_args("client")
        await (await asyncio.wait_for(connect(address, seconds, **arguments), seconds)).close()

    try:
        asyncio.run(handshake())
    except OSError as error:
        cause = error.__cause__ or error
        if isinstance(cause, ssl.SSLError | FileNotFoundError | PermissionError):
            raise ClusterError(f"no TLS connection to {address}: {first_line(cause)}") from error
        raise ClusterError(
            f"no scheduler answered at {address} within {seconds:g} s, or it refused this client"
        ) from error
    except Exception as error:
        raise ClusterError(f"cannot connect to {address}: {first_line(error)}") from error


def _client(target: Any) -> Any:
    with warnings.catch_warnings():
        # The nodes' check is stricter, and says it in a line.
        warnings.simplefilter("ignore", VersionMismatchWarning)
        return Client(target)

"""Call a function in a process of its own, on this machine or beside a scheduler.

A run's driver cannot be a task: it would die with its worker, and hold the thread that its own
tasks need. Nor can it be in the scheduler's process, whose event loop it would stall. Beside the
scheduler, it adds no machine to those whose loss ends the run.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import dask.config

from mtl_dask.errors import ClusterError, first_line

_STARTED = b"started\n"


def detach(call: Callable[[str | None], object], client: Any = None) -> str:
    """Start `call(scheduler's address)` and return the name of its host, once it has begun."""
    # The call travels through memory and a pipe, so no secret is on a disk or in a command line.
    payload = pickle.dumps(call)
    host, problem = (
        client.run_on_scheduler(_beside, payload) if client else _spawn(payload, None, {})
    )
    if problem:
        raise ClusterError(f"the run could not start on {host}: {problem}")
    return str(host)


async def _beside(payload: bytes, dask_scheduler: Any) -> tuple[str, str]:
    security = dask_scheduler.security
    tls = security.get_tls_config_for_role("client" if security.tls_client_cert else "scheduler")
    settings = {"ca-file": tls["ca_file"], "client.cert": tls["cert"], "client.key": tls["key"]}
    config = {f"distributed.comm.tls.{key}": value for key, value in settings.items()}
    return await asyncio.to_thread(_spawn, payload, dask_scheduler.address, config)


def _spawn(payload: bytes, address: str | None, config: Mapping[str, Any]) -> tuple[str, str]:
    """The host, and a problem or nothing. Dask would log the payload along with an exception."""
    try:
        process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        threading.Thread(target=process.wait, daemon=True).start()
        with process.stdin, process.stdout:
            process.stdin.write(pickle.dumps((payload, address, config)))
            process.stdin.close()
            output = process.stdout.read()
    except OSError as error:
        return socket.gethostname(), first_line(error)
    last = output.decode(errors="replace").strip().rpartition("\n")[2] or "its process was killed"
    return socket.gethostname(), "" if _STARTED in output else last


def _main() -> None:
    payload, address, config = pickle.loads(sys.stdin.buffer.read())
    call = pickle.loads(payload)
    dask.config.set(config)
    os.write(1, _STARTED)
    # Closing the pipe lets the parent go on.
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    call(address)


if __name__ == "__main__":
    _main()

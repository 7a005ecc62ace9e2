"""Call the pipeline's command for a run's outcome."""

import logging
import os
import signal
import subprocess

from mtl_dask.errors import printable
from mtl_dask.pipeline.config.spec import Hooks
from mtl_dask.pipeline.registry.record import Record
from mtl_dask.pipeline.registry.workdir import as_json

log = logging.getLogger(__name__)

_STANDARD_ERROR = 2


def call_hooks(hooks: Hooks, record: Record) -> None:
    """A hook that fails is a warning, which names it but not its command: that may hold a token."""
    events = [str(record.outcome)]
    if record.stale:
        events.append("stale")
    if record.decay:
        events.append("decayed")
    for event in events:
        if (command := getattr(hooks, event)) and (problem := _call(hooks, command, record)):
            log.warning("the %s hook %s", event, problem)


def _call(hooks: Hooks, command: str, record: Record) -> str | None:
    # Values reach the command as variables and on its input, so that none is parsed as shell.
    names = ("id", "pipeline", "outcome", "reason", "version", "champion", "decay")
    facts = {
        f"MTL_DASK_RUN_{name.upper()}": printable(str(getattr(record, name) or ""))
        for name in names
    }
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=hooks.directory,
            env=os.environ | facts,
            stdin=subprocess.PIPE,
            stdout=_STANDARD_ERROR,
            start_new_session=True,
        )
    except OSError as error:
        return f"could not start: {error}"
    with process:
        try:
            process.communicate(as_json(record), hooks.timeout_seconds)
        except subprocess.TimeoutExpired:
            return f"was stopped after {hooks.timeout_seconds:g} seconds"
        finally:
            # Also if this process is told to end: leaving the block waits with no limit.
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return f"ended with status {process.returncode}" if process.returncode else None

"""The list of commands, and errors as one line."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from mtl_dask.cli.backtest import backtest
from mtl_dask.cli.explain import explain
from mtl_dask.cli.export import export
from mtl_dask.cli.fit import fit
from mtl_dask.cli.info import info
from mtl_dask.cli.ingest import ingest
from mtl_dask.cli.init import init
from mtl_dask.cli.jobs import cancel, logs, status, submit
from mtl_dask.cli.messages import log, show_logs
from mtl_dask.cli.models import models
from mtl_dask.cli.parsing import StrictCommand
from mtl_dask.cli.predict import predict
from mtl_dask.cli.run import run
from mtl_dask.cli.schedule import schedule
from mtl_dask.errors import LockedError, MtlDaskError, one_line
from mtl_dask.pipeline.jobs.termination import Terminated, raise_on_sigterm
from mtl_dask.pipeline.registry.record import Outcome

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (fit, predict, run, backtest, ingest, explain, export, info, init, schedule):
    app.command(cls=StrictCommand)(command)
for job_command in (submit, status, logs, cancel):
    app.command(cls=StrictCommand)(job_command)
app.add_typer(models)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mtl-dask {version('mtl-dask')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Multi-task linear models for data larger than memory."""


def main() -> None:
    # Looking for cycles among the libraries' objects, as they load and at exit, takes 0.7 s.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    show_logs()
    raise_on_sigterm()
    try:
        app(prog_name="mtl-dask")
    except Terminated as error:
        log.error("%s", error)
        raise
    except Exception as error:
        if os.environ.get("MTL_DASK_TRACEBACK"):
            raise
        message = one_line(error)
        if not isinstance(error, MtlDaskError | OSError):
            message = f"{type(error).__name__}: {message} (set MTL_DASK_TRACEBACK=1 to see where)"
        log.error("%s", message)
        sys.exit((Outcome.LOCKED if isinstance(error, LockedError) else Outcome.FAILED).exit_code)

"""News, warnings and errors, as lines of text or of JSON."""

import json
import logging
import sys
import warnings
from datetime import UTC, datetime
from typing import Annotated

import typer

log = logging.getLogger("mtl_dask")

JsonLogs = Annotated[
    bool, typer.Option("--json-logs", help="Print only JSON, one object to a line.")
]


class _Text(logging.Handler):
    """News goes to standard output, and the rest to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


class _Json(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        print(json.dumps(line | getattr(record, "fields", {})), flush=True)


def show_logs(as_json: bool = False) -> None:
    log.handlers, log.propagate = [_Json() if as_json else _Text()], False
    log.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)

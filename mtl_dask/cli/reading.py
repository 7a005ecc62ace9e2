"""The flags that say how to read files, for every command that does."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer


def _flag(name: str, metavar: str, text: str, kind: Any = str) -> inspect.Parameter:
    option = typer.Option(metavar=metavar, help=text, rich_help_panel="Reading files")
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_FLAGS = (
    _flag("format", "NAME", "parquet, csv or svmlight. Default: by extension."),
    _flag("delimiter", "CHAR", "Default: comma, semicolon, tab or bar, whichever fits."),
    _flag("decimal", "CHAR", "The decimal mark. Default: a point."),
    _flag("thousands", "CHAR", "The mark that groups digits. Default: none."),
    _flag("encoding", "NAME", "Default: utf-8."),
    _flag("date_format", "FORMAT", "Such as %d/%m/%Y, where dates are ambiguous."),
    _flag("null_values", "TEXT", "Means missing; repeat for more. Default: NA, null…", list[str]),
    _flag("incomplete", "ACTION", "Rows without a task or target: refuse, or skip (as fit does)."),
)


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `reading` parameter into flags. It gets the `ReadOptions` fields given."""

    @wraps(command)
    def wrapped(**flags: Any) -> None:
        given = {flag.name: flags.pop(flag.name) for flag in _FLAGS}
        reading = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v}
        command(**flags, reading=reading)

    signature = inspect.signature(command)
    own = [parameter for name, parameter in signature.parameters.items() if name != "reading"]
    wrapped.__signature__ = signature.replace(parameters=[*own, *_FLAGS])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {p.name: p.annotation for p in (*own, *_FLAGS)}
    return wrapped

"""Flags and displays that several commands share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Annotated

import typer

from mtl_dask.cli.messages import log
from mtl_dask.core import progress
from mtl_dask.errors import printable

Task = Annotated[str, typer.Option(metavar="COL", help="The column that names each row's task.")]
Target = Annotated[str, typer.Option(metavar="COL", help="The column to predict.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler, or its file. Default: this machine."),
]


Where = Annotated[
    str, typer.Argument(metavar="WORKDIR", help="A work directory, or its pipeline file.")
]
Json = Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")]
SavedModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A saved model, or a work directory.")
]
_SHOWN = 12
_CELL_LENGTH = 200


def names(text: str | None) -> tuple[str, ...] | None:
    """The names in a comma-separated flag."""
    return None if text is None else tuple(name.strip() for name in text.split(",") if name.strip())


def prepare_kernels() -> None:
    """Call it before the heavy imports, which the first compiling can then overlap."""
    from mtl_dask.kernels.ahead import compile_ahead

    if compile_ahead():
        log.info("Compiling the numerical kernels, which takes some seconds once after installing")


@contextmanager
def working(
    scheduler: str | None = None, reads: Sequence[str] = (), writes: Sequence[str] = ()
) -> Iterator[None]:
    """Show progress, and compute on the scheduler's workers, which must reach the places."""
    with progress.listening(_bar), ExitStack() as stack:
        if scheduler is not None:
            from mtl_dask.cluster.checks import Places
            from mtl_dask.cluster.connection import connected
            from mtl_dask.cluster.settings import ClusterSettings
            from mtl_dask.storage.folder import Folder

            places = Places([*map(Folder.at, reads)], [*map(Folder.at, writes)])
            stack.enter_context(connected(ClusterSettings().at(scheduler), places))
        yield


@contextmanager
def _bar(description: str, total: int) -> Iterator[progress.Advance]:
    """A bar on a terminal, once the work has lasted long enough to need one."""
    from rich.console import Console
    from rich.progress import Progress

    console, start = Console(stderr=True), monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(description, total=total or None, visible=False)
        yield lambda steps: bars.update(bar, advance=steps, visible=monotonic() > start + 0.5)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for position, title in enumerate(header):
        table.add_column(printable(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    # Users' labels are text, not markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else printable(_shortened(str(value)))


def _shortened(text: str) -> str:
    return text if len(text) <= _CELL_LENGTH else text[: _CELL_LENGTH - 1] + "…"


def print_scores(scores: Mapping[str, Mapping[str, float | None]], rows: int) -> None:
    if scores:
        metrics = list(next(iter(scores.values())))
        print(f"\nScores on {rows:,} held-out rows")
        cells = ([name, *(values.get(m) for m in metrics)] for name, values in scores.items())
        print_table(["model", *metrics], cells)


def in_brief(items: Sequence[object]) -> str:
    more = f", … ({len(items):,} in all)" if len(items) > _SHOWN else ""
    return ", ".join(_cell(str(item)) for item in items[:_SHOWN]) + more

"""mtl-dask backtest"""

import logging
import math
from typing import TYPE_CHECKING, Annotated

import typer

from mtl_dask.cli.common import Json, Scheduler, prepare_kernels, print_table, working
from mtl_dask.cli.messages import log
from mtl_dask.cli.run import PipelineFile

if TYPE_CHECKING:
    import pandas as pd

    from mtl_dask.metrics.backtests import Backtest

_SHOWN_LEVELS, _SHOWN_HORIZONS = 5, 31


def backtest(
    file: PipelineFile,
    origins: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many. Default: up to 4.")
    ] = None,
    horizon: Annotated[
        float | None,
        typer.Option(metavar="DAYS", help="How far to forecast. Default: by the dates' spacing."),
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="PATH.html", help="Write a report on the errors.")
    ] = None,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Forecast a pipeline's past from rolling origins, and print the errors."""
    if as_json:
        # News goes to standard output too.
        log.setLevel(logging.WARNING)
    prepare_kernels()
    from mtl_dask.pipeline.backtesting import backtest_pipeline, place_for_report
    from mtl_dask.pipeline.config.connection import on_cluster
    from mtl_dask.pipeline.loading import load_pipeline
    from mtl_dask.pipeline.registry.workdir import as_json as to_json

    pipeline = load_pipeline(file)
    place = None if report is None else place_for_report(pipeline, report)
    with working(), on_cluster(pipeline, pipeline.cluster_at(scheduler), pipeline.data.source):
        result = backtest_pipeline(pipeline, origins, horizon)
    if as_json:
        print(to_json(result.to_dict(), indent=1).decode())
    else:
        _print(result)
    if place is not None:
        # Its plotting library is slow to import.
        from mtl_dask.report import render_backtest

        above, name = place.split()
        above.write(name, render_backtest(pipeline.name, result).encode())
        log.info("The report is %s", place)


def _print(result: "Backtest") -> None:
    first, last = result.by_date.index[[0, -1]].astype(str)
    rows, origins = result.overall["rows"].iloc[0], len(result.origins)
    print(f"Forecasts of {rows:,} rows, {first} to {last}, from {origins} origin(s)")
    _print_frame(result.overall.drop(columns="rows"))
    print()
    _print_frame(_beside_baselines(result.by_origin))
    print()
    horizons = _beside_baselines(result.by_horizon)
    _print_frame(horizons.iloc[:: math.ceil(len(horizons) / _SHOWN_HORIZONS)])
    for name, frame in [("task", result.by_task), *result.by_group.items()]:
        levels = _beside_baselines(frame).rename_axis(name)
        # WAPE would put the smallest first, whose errors matter least.
        loss = levels["deviance"] if "deviance" in levels else 1 - levels["accuracy"]
        worst = (levels["rows"] * loss).nlargest(_SHOWN_LEVELS).index
        print(f"\nThe {len(worst)} of {len(levels):,} that add most to the error")
        _print_frame(levels.loc[worst])


def _beside_baselines(frame: "pd.DataFrame") -> "pd.DataFrame":
    """The model's metrics, and each baseline's first."""
    own, *baselines = frame.index.unique("model")
    metric = frame.loc[own].drop(columns="rows").dropna(axis=1, how="all").columns[0]
    return frame.loc[own].assign(**{f"{n} {metric}": frame.loc[n][metric] for n in baselines})


def _print_frame(frame: "pd.DataFrame") -> None:
    frame = frame.dropna(axis=1, how="all")
    rows = zip(frame.index.astype(str), frame.itertuples(index=False), strict=True)
    print_table([frame.index.name, *frame], ([label, *map(_number, row)] for label, row in rows))


def _number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:#.4g}"

"""The sections on forecasts: actual against forecast over time, by horizon, and by version."""

from collections.abc import Iterator, Mapping

import pandas as pd

from mtl_dask.metrics.forecast_errors import LEVEL
from mtl_dask.report import lines
from mtl_dask.report.figures import BLACK, BLUE, GREY, ORANGE
from mtl_dask.report.lines import Chart
from mtl_dask.report.section import Bar, Section, counted

#: Fewer points than this make no line worth drawing.
FEWEST_POINTS = 3
LISTED_VERSIONS = 10
PERCENTAGES = {"wape": "WAPE, %", "bias": "Bias, %", "coverage": "Coverage, %"}


def over_time_sections(
    total: pd.DataFrame, tasks: Mapping[str, pd.DataFrame], quantity: str, origin: str
) -> Iterator[Section]:
    """Frames are by time, with "actual", "forecast", "low" and "high".

    `quantity` names what they hold, and `origin` says where the forecasts come from.
    """
    if len(total) < FEWEST_POINTS:
        return
    tasks = {name: own for name, own in tasks.items() if len(own) >= FEWEST_POINTS}
    text = f"Forecast {origin}."
    if any(own["low"].notna().any() for own in (total, *tasks.values())):
        text += (
            f" A band is to hold {LEVEL:.0%} of the actuals. For a single row it is the model's "
            "interval, and for several it follows from the errors at earlier times."
        )
    charts = [_against_actual(f"Task {name}", own) for name, own in tasks.items()]
    rows = [(185, [_against_actual(f"{quantity}, all tasks", total)])]
    rows += [(125, charts[first : first + 2]) for first in range(0, len(charts), 2)]
    figure = lines.draw("Actual and forecast values over time", rows, total.index)
    yield Section("Actual and forecast", text, figure=figure)


def _against_actual(title: str, sums: pd.DataFrame) -> Chart:
    return Chart(title, sums[["actual", "forecast"]], (BLACK, BLUE), (sums["low"], sums["high"]))


def horizon_sections(
    errors: pd.DataFrame, coverage: pd.Series, label: str, unit: str, origin: str
) -> Iterator[Section]:
    """`errors` has a column for each model, ours first. Both are by horizon."""
    if len(errors := errors.dropna(axis=1, how="all").dropna(how="all")) >= FEWEST_POINTS:
        charts = [Chart(label, errors, (BLUE, ORANGE, GREY), include=0, x_label=unit)]
        if coverage.notna().any():
            title, shares = f"Coverage of the {LEVEL:.0%} interval, %", 100 * coverage.to_frame()
            charts.append(Chart(title, shares, rule=100 * LEVEL, include=100, x_label=unit))
        figure = lines.draw("Each model's error against the horizon", [(180, charts)], errors.index)
        yield Section("Error by horizon", f"Forecast {origin}.", figure=figure)


def version_sections(versions: pd.DataFrame) -> Iterator[Section]:
    """Given each version's realised figures, oldest first."""
    if versions.empty:
        return
    versions = versions[versions["metric"] == versions["metric"].iloc[-1]].dropna(axis=1, how="all")
    shown = versions.iloc[::-1][:LISTED_VERSIONS]
    table = {"Version": shown["version"]}
    if "first_day" in shown:
        table["From"] = shown["first_day"]
        table |= {"To": shown["last_day"]} if any(shown["last_day"] != table["From"]) else {}
    table |= {"Rows": shown["rows"], shown["metric"].iloc[0].capitalize(): shown["loss"]}
    table |= {label: 100 * shown[name] for name, label in PERCENTAGES.items() if name in shown}
    text, figure = "Each version on the rows that came while it served.", None
    if "relative_loss" in shown:
        text += (
            " Relative loss is its loss over that of each task's mean on the same rows, "
            "which makes easy and hard days comparable. Below 1, the model is better."
        )
        ratios = shown["relative_loss"]
        table["Relative loss"], longest = ratios, max(ratios.max(), 1)
        table[""] = ratios.dropna().map(lambda ratio: Bar(0, ratio / longest, zero=1 / longest))
        if len(versions) > LISTED_VERSIONS:
            line = versions.set_index("version")[["relative_loss"]]
            chart = Chart("Relative loss", line, rule=1, include=0, x_label="Version")
            figure = lines.draw("Each version's relative loss", [(160, [chart])], line.index)
            text += f" The table has the latest of {counted(len(versions), 'version')}."
    yield Section("Accuracy across versions", text, pd.DataFrame(table), figure=figure)

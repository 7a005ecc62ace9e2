"""A backtest's result as a page."""

import pandas as pd

from mtl_dask.metrics.backtests import Backtest
from mtl_dask.report.forecasts import PERCENTAGES, horizon_sections, over_time_sections
from mtl_dask.report.page import render_page
from mtl_dask.report.section import METRIC_NAMES, Section

_NAMES = METRIC_NAMES | PERCENTAGES | {"brier": "Brier score", "rows": "Rows"}


def render_backtest(name: str, result: Backtest) -> str:
    """Like `render_report`, it loads nothing and runs no script."""
    overall, dates = _named(result.overall.drop(columns="rows")), result.by_date
    ours, origin = overall.index[0], "from the latest origin before each time"
    metric = overall.loc[ours].dropna().index[0]
    horizons, origins = _named(result.by_horizon), _named(result.by_origin)
    by_origin = origins[metric].unstack("model")[overall.index].add_prefix(f"{metric}: ")
    sections = [
        Section("Accuracy", table=overall.T.rename_axis("Metric").reset_index()),
        *over_time_sections(dates.dropna(subset="forecast"), {}, "Total", origin),
        *horizon_sections(
            horizons[metric].unstack("model")[overall.index],
            result.by_horizon.loc[ours].get("coverage", pd.Series()),
            metric,
            "Days ahead" if isinstance(dates.index, pd.DatetimeIndex) else "Horizon",
            origin,
        ),
        Section(
            "Error by origin",
            table=by_origin.set_axis(by_origin.index.astype(str).rename("Origin")).reset_index(),
        ),
    ]
    facts = overall.loc[ours].dropna().iloc[:3].to_dict()
    facts |= {"Origins": len(result.origins), "Rows": int(dates["rows"].sum())}
    return render_page(name, "Backtest", facts, sections)


def _named(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.assign(**{name: 100 * frame[name] for name in PERCENTAGES if name in frame})
    return frame.dropna(axis=1, how="all").rename(columns=_NAMES)

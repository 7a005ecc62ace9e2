"""One self-contained HTML page about a fitted model, or about a backtest."""

from mtl_dask.report.backtests import render_backtest
from mtl_dask.report.page import render_report
from mtl_dask.report.section import Section

__all__ = ["Section", "render_backtest", "render_report"]

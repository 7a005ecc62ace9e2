"""One self-contained HTML page about a fitted model."""

from mtl_dask.report.page import render_report
from mtl_dask.report.section import Section

__all__ = ["Section", "render_report"]

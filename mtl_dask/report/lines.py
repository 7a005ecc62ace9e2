"""Line charts, written as SVG. A report has up to 16, and matplotlib takes 35 ms for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from mtl_dask.errors import printable
from mtl_dask.report.figures import BLUE, GREY
from mtl_dask.report.section import Figure

#: In points, as the other figures are.
WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 677, 50, 22, 24, 22
_CHARACTER, _MOST_DOTS = 6, 60


@dataclass(frozen=True)
class Chart:
    title: str
    #: A column for each line, indexed by dates or numbers. The first is drawn on top.
    lines: pd.DataFrame
    colours: Sequence[str] = (BLUE,)
    #: The low and high edge of a band, by the same index.
    band: tuple[pd.Series, pd.Series] | None = None
    #: Where a dashed line goes across, and a value that the scale is to include.
    rule: float | None = None
    include: float | None = None
    x_label: str = ""


def draw(description: str, rows: Sequence[tuple[int, Sequence[Chart]]], x: pd.Index) -> Figure:
    """Each row has a height and its charts, which all span `x`. The first has the legend."""
    height = sum(height for height, _ in rows)
    size = {"width": f"{WIDTH}pt", "height": f"{height}pt", "viewBox": f"0 0 {WIDTH} {height}"}
    svg, top = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg"), 0
    for height, charts in rows:
        for number, chart in enumerate(charts):
            width, font = WIDTH / len(charts), "9.5px 'DejaVu Sans', sans-serif"
            place = f"translate({number * width:.0f} {top})"
            panel = _add(svg, "g", transform=place, style=f"font: {font}", fill=GREY)
            _panel(panel, chart, x, width, height, has_legend=not (top or number))
        top += height
    return Figure(description, ElementTree.tostring(svg, "utf-8"))


def _panel(
    panel: Any, chart: Chart, x: pd.Index, width: float, height: float, *, has_legend: bool
) -> None:
    right, bottom = width - _RIGHT, height - _BOTTOM - 14 * bool(chart.x_label)
    marks = np.array([chart.rule, chart.include], float)
    values = np.concatenate([chart.lines.to_numpy(float).ravel(), *(chart.band or ()), marks])
    values = values[np.isfinite(values)]
    ends = (values.min(), values.max()) if len(values) else (0, 1)
    ticks = np.asarray(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(*ends))

    def across(times: pd.Index) -> np.ndarray:
        return np.interp(_as_numbers(times), _as_numbers(x[[0, -1]]), [_LEFT + 14, right - 14])

    def up(values: Any) -> np.ndarray:
        return np.asarray(np.interp(values, ticks[[0, -1]], [bottom, _TOP]))

    for tick, y in zip(ticks, up(ticks), strict=True):
        _add(panel, "path", d=f"M{_LEFT} {y:.1f}H{right}", stroke="#e9ecf1")
        _add(panel, "text", _label(tick), x=_LEFT - 5, y=f"{y + 3:.1f}", text_anchor="end")
    labels = [f"{time:%Y-%m-%d}" if isinstance(time, pd.Timestamp) else _label(time) for time in x]
    room, last = _CHARACTER * max(map(len, labels)) + 30, -np.inf
    for label, at in zip(labels, across(x).round(1), strict=True):
        if at >= last + room:
            _add(panel, "path", d=f"M{(last := at)} {bottom}v3", stroke=GREY)
            _add(panel, "text", label, x=at, y=bottom + 13, text_anchor="middle")
    _add(panel, "text", chart.x_label, x=(_LEFT + right) / 2, y=bottom + 27, text_anchor="middle")
    title, most = printable(chart.title), int((right - _LEFT) / _CHARACTER)
    title = title if len(title) <= most else title[:most] + "…"
    _add(panel, "text", title, x=_LEFT, y=_TOP - 8, fill="#1c242e", style="font-size: 10px")

    positions = across(chart.lines.index)
    if chart.band:
        low, high = map(up, chart.band)
        for run in np.ma.clump_unmasked(np.ma.masked_invalid(low + high)):
            edge = np.r_[positions[run], positions[run][::-1]], np.r_[low[run], high[run][::-1]]
            _add(panel, "polygon", points=_points(*edge), fill=BLUE, stroke=BLUE, opacity=0.16)
    if chart.rule is not None:
        rule = f"M{_LEFT} {up(chart.rule):.1f}H{right}"
        _add(panel, "path", d=rule, stroke=GREY, stroke_width=0.8, stroke_dasharray="3 2")
    for (name, line), colour in reversed(
        list(zip(chart.lines.items(), chart.colours, strict=False))
    ):
        known = np.isfinite(y := up(line.to_numpy(float)))
        points = _points(positions[known], y[known])
        _add(panel, "polyline", points=points, fill="none", stroke=colour, stroke_width=1.3)
        if len(line) <= _MOST_DOTS:
            dots = "".join(f"M{point}h0" for point in points.split())
            _add(panel, "path", d=dots, stroke=colour, stroke_width=3.8, stroke_linecap="round")
        if has_legend and chart.lines.shape[1] > 1:
            _add(panel, "text", f"● {name}", x=right, y=_TOP - 8, fill=colour, text_anchor="end")
            right -= _CHARACTER * (len(str(name)) + 2)


def _add(parent: Any, tag: str, text: str = "", **attributes: Any) -> Any:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element


def _as_numbers(times: pd.Index) -> np.ndarray:
    is_dated = isinstance(times, pd.DatetimeIndex)
    return np.asarray(times.as_unit("s").asi8 if is_dated else times, float)


def _points(x: np.ndarray, y: np.ndarray) -> str:
    return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))


def _label(value: float) -> str:
    text = f"{value:,.6g}" if abs(value) < 1e6 else f"{value:.4g}".replace("e+0", "e")
    return text.replace("-", "−")

"""The report's plots, as SVG. They hold numbers and our own words: users' names go in tables."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from mtl_dask.report.section import Figure

Arguments = ParamSpec("Arguments")

BLUE, ORANGE, GREY, BLACK = "#2563a8", "#d1660f", "#66707c", "#1c242e"
CLASS_COLOURS = {
    "orange": ORANGE,
    "blue": BLUE,
    "green": "#2e8b57",
    "purple": "#7b4fa8",
    "grey": GREY,
}
MOST_DOTS, BINS = 1200, 10
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mtl-dask",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8bfc8",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    # Or each title is placed by measuring everything around it.
    "axes.titley": 1,
    "axes.labelcolor": "#39424e",
    "xtick.color": GREY,
    "ytick.color": GREY,
}


def _figure(
    description: str,
) -> Callable[[Callable[Arguments, Any]], Callable[Arguments, Figure]]:
    """Draw in the report's style, whatever the user's matplotlibrc says."""

    def decorate(draw: Callable[Arguments, Any]) -> Callable[Arguments, Figure]:
        @wraps(draw)
        def drawn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
            svg = io.BytesIO()
            style = {**matplotlib.rcParamsDefault, **_STYLE}
            del style["backend"]
            with matplotlib.rc_context(style):
                draw(*arguments, **options).savefig(svg, format="svg", metadata={"Date": None})
            return Figure(description, svg.getvalue())

        return drawn

    return decorate


def _panels(count: int, height: float = 3.1) -> tuple[Any, Any]:
    # Fixed margins, since an automatic layout draws everything twice.
    figure = matplotlib.figure.Figure((9.4, height))
    margins = {"left": 0.085, "right": 0.985, "bottom": 0.5 / height, "top": 1 - 0.28 / height}
    margins["wspace"] = 0.1 * count
    return figure, figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0]


@_figure("The gain of each task over the simpler models, against its number of rows")
def gains(rows: pd.Series, gain: Mapping[str, pd.Series], x_label: str, y_label: str) -> Any:
    figure, panels = _panels(len(gain))
    for axes, (name, values) in zip(panels, gain.items(), strict=True):
        known = np.isfinite(values) & (rows > 0)
        x, y = rows[known].to_numpy(float), values[known].to_numpy()
        axes.axhline(0, color=GREY, linewidth=0.8)
        _cloud(axes, x, y)
        if len(x) >= 2 * BINS:
            _trend(axes, *_binned(x, np.ones(len(x)), y, bins=min(BINS, len(x) // 10)))
        if len(x) > MOST_DOTS and (reach := np.quantile(np.abs(y), 0.98)) > 0:
            axes.set_ylim(-reach, reach)
        axes.set(title=_against(name), xlabel=x_label)
        if len(x) and x.max() > 10 * x.min():
            axes.set_xscale("log")
            _log_ticks(axes.xaxis)
    panels[0].set_ylabel(y_label)
    return figure


@_figure("The distribution of the tasks' gains over the simpler models")
def gain_spread(gain: Mapping[str, pd.Series], x_label: str) -> Any:
    figure, panels = _panels(len(gain), 2.5)
    for axes, (name, values) in zip(panels, gain.items(), strict=True):
        if len(known := values[np.isfinite(values)].to_numpy()):
            # The outermost bars hold all that lies beyond them.
            reach = np.quantile(np.abs(known), 0.95) or 1
            edges = np.linspace(-reach, reach, 2 * min(max(len(known) // 10, 4), 20) + 1)
            known = known.clip(-reach, reach)
            tasks, middle = np.histogram(known, edges)[0], len(edges) // 2
            axes.stairs(tasks[:middle], edges[: middle + 1], fill=True, color=ORANGE, alpha=0.6)
            axes.stairs(tasks[middle:], edges[middle:], fill=True, color=BLUE, alpha=0.6)
        axes.set(title=_against(name), xlabel=x_label)
        axes.locator_params(nbins=5)
    panels[0].set_ylabel("Tasks")
    return figure


def _against(name: str) -> str:
    return f"Against the {name} model" + "s" * (name == "separate")


@_figure("Residuals against predictions, and their distribution")
def residuals(sample: pd.DataFrame) -> Any:
    figure, (left, right) = _panels(2)
    weight, predicted, observed = sample.to_numpy().T
    residual = observed - predicted
    left.axhline(0, color=GREY, linewidth=0.8)
    _cloud(left, predicted, residual)
    _trend(left, *_binned(predicted, weight, residual))
    left.set(xlabel="Predicted", ylabel="Observed − predicted")
    _distribution(right, residual, weight, _edges(residual), BLUE)
    right.set(xlabel="Observed − predicted", ylabel="Share of rows, %")
    return figure


@_figure("The observed mean against the predicted one, and the distribution of deviance residuals")
def means(sample: pd.DataFrame, residual: np.ndarray) -> Any:
    figure, (left, right) = _panels(2)
    weight, predicted, observed = sample.to_numpy().T
    x, y = _binned(predicted, weight, observed)
    left.plot(x[[0, -1]], x[[0, -1]], color=GREY, linewidth=0.8, linestyle="--")
    _trend(left, x, y)
    left.set(xlabel="Predicted mean", ylabel="Observed mean")
    if y.min() > 0 and x[-1] > 10 * x[0]:
        left.set(xscale="log", yscale="log")
        _log_ticks(left.xaxis)
        _log_ticks(left.yaxis)
    _distribution(right, residual, weight, _edges(residual), BLUE)
    right.set(xlabel="Deviance residual", ylabel="Share of rows, %")
    return figure


@_figure("A feature's effect against its value, for all rows and for some of the tasks")
def curve(knots: np.ndarray, shared: np.ndarray, of_tasks: np.ndarray, y_label: str) -> Any:
    """`shared` has a row for each output."""
    figure, (axes,) = _panels(1, 2.7)
    axes.axhline(0, color=GREY, linewidth=0.8)
    if len(of_tasks):
        axes.plot(knots, of_tasks.T, color=BLUE, linewidth=0.8, alpha=0.3)
    for values, colour in zip(shared, CLASS_COLOURS.values(), strict=False):
        axes.plot(knots, values, "o-", color=colour, markersize=3.5, linewidth=1.8)
    axes.set(xlabel="Value of the feature", ylabel=y_label)
    return figure


@_figure("The observed rate against the predicted one, and the predictions by outcome")
def calibration(sample: pd.DataFrame, calibrated: bool, outcome: str) -> Any:
    figure, (left, right) = _panels(2)
    weight, predicted, observed = sample.to_numpy().T
    x, y = _binned(predicted, weight, observed)
    label = "Predicted probability" if calibrated else "Score"
    if calibrated:
        ends = [min(x.min(), y.min()), max(x.max(), y.max())]
        left.plot(ends, ends, color=GREY, linewidth=0.8, linestyle="--")
    _trend(left, x, y)
    left.set(xlabel=label, ylabel=f"Share that is {outcome}")
    for value, name, colour in ((0, f"not {outcome}", BLUE), (1, outcome, ORANGE)):
        if (rows := observed == value).any():
            _distribution(right, predicted[rows], weight[rows], _edges(predicted), colour, name)
    right.set(xlabel=label, ylabel="Share of each outcome's rows, %")
    right.legend(frameon=False, loc="upper right")
    return figure


@_figure("The score of each candidate, with a ring around the chosen one")
def surface(points: pd.DataFrame, values: np.ndarray, chosen: int, label: str, sign: int) -> Any:
    """Darker is better. `sign` is 1 where that means greater."""
    best = points.iloc[chosen]
    varied = [name for name in ("lam", "nu") if name in points and points[name].nunique() > 1]
    symbols = {"nu": "ν", "lam": "λ"}
    if len(varied) < 2:
        figure, (axes,) = _panels(1)
        name = (varied or ["nu"])[0]
        line = pd.Series(values).groupby(points[name]).mean()
        axes.plot(line.to_numpy(), "o-", color=BLUE, markersize=4)
        _ring(axes, line.index.get_loc(best[name]), values[chosen])
        _ticks(axes.xaxis, line.index)
        axes.set(xlabel=symbols[name], ylabel=label)
        return figure
    figure, (axes,) = _panels(1, 3.9)
    grid = pd.Series(values).groupby([points["nu"], points["lam"]]).mean().unstack()
    # The worst corner of a wide grid would otherwise take all the contrast.
    ends = np.nanquantile(values, [0.3, 1] if sign > 0 else [0, 0.7])
    colours = "YlGnBu" if sign > 0 else "YlGnBu_r"
    image = axes.imshow(
        grid,
        colours,
        vmin=ends[0],
        vmax=ends[1],
        aspect="auto",
        origin="lower",
        interpolation="none",
    )
    _ring(axes, grid.columns.get_loc(best["lam"]), grid.index.get_loc(best["nu"]))
    _ticks(axes.xaxis, grid.columns)
    _ticks(axes.yaxis, grid.index)
    axes.set(xlabel="λ (larger pulls the tasks together)", ylabel="ν (larger fits more closely)")
    figure.subplots_adjust(left=0.1)
    bar = figure.colorbar(
        image, label=label, pad=0.02, fraction=0.1, extend="min" if sign > 0 else "max"
    )
    bar.ax.ticklabel_format(useOffset=False)
    return figure


@_figure("The held-out loss of each pair of penalties, with a ring around the chosen one")
def paths(
    sizes: np.ndarray, loss: np.ndarray, chosen: Sequence[float], labels: Sequence[str]
) -> Any:
    """For candidates that form no grid."""
    figure, (axes,) = _panels(1, 3.9)
    style = {"s": 70, "cmap": "YlGnBu_r", "edgecolors": "#b8bfc8", "linewidths": 0.5}
    dots = axes.scatter(*sizes.T, c=loss, **style)
    _ring(axes, *chosen)
    axes.set(xscale="log", yscale="log", xlabel=labels[0], ylabel=labels[1])
    for axis in (axes.xaxis, axes.yaxis):
        _log_ticks(axis)
    figure.colorbar(dots, label="Held-out loss", pad=0.02, fraction=0.1)
    return figure


def _log_ticks(axis: Any) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=[1, 2, 5] if high < 1000 * low else [1]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))


def _short(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.2g}"


def _ring(axes: Any, x: float, y: float) -> None:
    axes.plot(x, y, "o", markersize=11, fillstyle="none", color="#ff8a1e", markeredgewidth=2.2)


def _ticks(axis: Any, values: pd.Index) -> None:
    positions = np.arange(0, len(values), -(-len(values) // 13))
    axis.set_ticks(positions, [_short(value) for value in values[positions]])


def _cloud(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:MOST_DOTS]
    size, alpha = (5, 0.55) if len(x) < 300 else (3, 0.3)
    axes.plot(x[shown], y[shown], "o", color=BLUE, markersize=size, alpha=alpha, markeredgewidth=0)
    axes.locator_params(nbins=6)


def _trend(axes: Any, x: np.ndarray, y: np.ndarray) -> None:
    axes.plot(x, y, "o-", color=ORANGE, markersize=4, linewidth=1.8)


def _binned(
    x: np.ndarray, weight: np.ndarray, y: np.ndarray, bins: int = BINS
) -> tuple[np.ndarray, np.ndarray]:
    """The means of x and y in bins of about equally many points."""
    edges = np.quantile(x, np.arange(1, bins) / bins)
    _, group = np.unique(np.searchsorted(edges, x), return_inverse=True)
    total = np.bincount(group, weight)
    return np.bincount(group, weight * x) / total, np.bincount(group, weight * y) / total


def _edges(values: np.ndarray) -> np.ndarray:
    low, high = np.quantile(values, [0.001, 0.999])
    margin = 1e-6 * max(abs(low), abs(high)) or 0.5
    return np.linspace(low - margin, high + margin, 41)


def _distribution(
    axes: Any,
    values: np.ndarray,
    weight: np.ndarray,
    edges: np.ndarray,
    colour: str,
    name: str = "",
) -> None:
    shares, _ = np.histogram(values, edges, weights=100 * weight / weight.sum())
    axes.stairs(shares, edges, fill=True, color=colour, alpha=0.55, linewidth=0, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.yaxis.set_major_locator(MaxNLocator(5))

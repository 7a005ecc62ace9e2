"""Put the sections together as HTML."""

import base64
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jinja2

from mtl_dask.metrics.scores import Scores
from mtl_dask.model import Model
from mtl_dask.moments import Moments
from mtl_dask.report.learned import coefficient_sections, tuning_section
from mtl_dask.report.quality import quality_sections, supported_metrics
from mtl_dask.report.section import (
    METRIC_NAMES,
    MOST_COLUMNS,
    MOST_ROWS,
    Bar,
    Best,
    Section,
    numeric_columns,
    written,
)
from mtl_dask.report.terms import curve_sections, variation_sections
from mtl_dask.selection.search import SearchResult

_HEADLINES = (
    "deviance",
    "rmse",
    "r2",
    "explained_variance",
    "auc",
    "mean_task_auc",
    "balanced_accuracy",
)


def render_report(
    name: str,
    model: Model,
    scores: Mapping[str, Scores] | None = None,
    *,
    search: SearchResult | None = None,
    moments: Moments | None = None,
    seconds: Mapping[str, float] | None = None,
    sections: Sequence[Section] = (),
    period: str = "",
    forecasts: Sequence[Section] = (),
) -> str:
    """A page that loads nothing and runs no script. Save it as UTF-8.

    `scores` starts with the model's own, as "multi-task"; "pooled" and "separate" may follow.
    Without a search, the model's `moments` give a tuning surface. `seconds` is by stage.
    `period` names the scored rows if they are the latest, and `forecasts` follow their scores.
    """
    scores, tuning = scores or {}, tuning_section(model, search, moments)
    accuracy, *quality = quality_sections(model, scores, period)
    parts = [
        *(section for section in sections if section.tone),
        accuracy,
        *forecasts,
        *quality,
        *variation_sections(model),
        *curve_sections(model),
        *([tuning] if tuning.text else []),
        *coefficient_sections(model),
        *(section for section in sections if not section.tone),
        *([_time(seconds)] if seconds else []),
    ]
    family = f" · {model.family.name.replace('_', ' ').capitalize()}" if model.family else ""
    return render_page(name, model.estimator + family, _facts(model, scores, period), parts)


def render_page(
    name: str, subtitle: str, facts: Mapping[str, Any], sections: Sequence[Section]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "written": written,
        "numeric_columns": numeric_columns,
        "base64": lambda b: base64.b64encode(b).decode(),
    }
    environment.tests |= {
        "bar": lambda value: isinstance(value, Bar),
        "best": lambda value: isinstance(value, Best),
    }
    return environment.get_template("page.html").render(
        name=name,
        subtitle=subtitle,
        facts=facts,
        sections=sections,
        most_rows=MOST_ROWS,
        most_columns=MOST_COLUMNS,
        version=version("mtl-dask"),
    )


def _facts(model: Model, scores: Mapping[str, Scores], period: str) -> dict[str, Any]:
    overall = next(map(supported_metrics, scores.values()), {})
    if period:
        # It sets a forecast against each task's mean in the period, which nobody knew beforehand.
        overall.pop("explained_variance", None)
    facts: dict[str, Any] = {METRIC_NAMES[m]: overall[m] for m in _HEADLINES if m in overall}
    facts |= {"Tasks": len(model.tasks), "Features": len(model.encoder.names)}
    if "task_rows" in model.details:
        rows = model.details["task_rows"]
        facts["Training rows"] = int(rows.max() if model.columns_are_tasks else rows.sum())
    return facts


def _time(seconds: Mapping[str, float]) -> Section:
    longest = max(seconds.values()) or 1
    rows = [
        {"Stage": stage, "Seconds": float(time), "": Bar(0, time / longest)}
        for stage, time in seconds.items()
    ]
    return Section("Time", f"{sum(seconds.values()):,.2f} seconds in all.", rows)

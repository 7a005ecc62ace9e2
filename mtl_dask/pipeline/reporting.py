"""A run's HTML report."""

from collections.abc import Iterator, Mapping, Sequence

from mtl_dask.metrics.scores import Scores
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.forecast_sections import forecast_sections
from mtl_dask.pipeline.registry.history import HistoryEntry
from mtl_dask.pipeline.registry.record import Outcome, Record
from mtl_dask.pipeline.training.fitting import Trained
from mtl_dask.report import Section, render_report


def write_report(
    pipeline: Pipeline,
    record: Record,
    trained: Trained,
    scores: Mapping[str, Scores],
    history: Sequence[HistoryEntry],
    places: list[str],
) -> None:
    page = render_report(
        pipeline.name,
        trained.model,
        scores,
        search=trained.search,
        moments=trained.moments,
        seconds=record.seconds,
        sections=list(_sections(record)),
        period=record.held_out_period,
        forecasts=list(forecast_sections(pipeline, trained, history)),
    )
    for place in places:
        above, name = inputs.folder(pipeline, place).split()
        above.write(name, page.encode())
    record.report = places[-1]


def _sections(record: Record) -> Iterator[Section]:
    if record.version:
        promoted = record.outcome == Outcome.PROMOTED
        title = f"Version {record.version} was {'promoted' if promoted else 'not promoted'}"
        table = [
            {"Check": c["check"], "Result": c["status"], "Finding": c["detail"]}
            for c in record.gate
        ]
        text = record.reason and f"The reason: {record.reason}."
        yield Section(title, text, table, "good" if promoted else "bad")
    if record.decay:
        yield Section("Accuracy has decayed", f"{record.decay.capitalize()}.", tone="warning")
    if record.drift:
        text = "The population stability index of the new rows against the champion's."
        table = [{"Feature": name, "Index": index} for name, index in record.drift.items()]
        yield Section("Features have drifted", text, table, "warning")

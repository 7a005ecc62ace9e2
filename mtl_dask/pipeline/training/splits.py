"""The rows that a run's models are fitted on, with their statistics as views of one pass."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Self

from mtl_dask.engine.source import Source
from mtl_dask.estimators.passes import OnePass
from mtl_dask.moments.statistics import Statistics
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.pipeline.training.holdout import Holdout, LatestPeriod, RandomRows
from mtl_dask.pipeline.training.incremental import Totals
from mtl_dask.selection.periods import kept_column, latest_period


class TrainingRows(NamedTuple):
    source: Source
    statistics: Callable[[OnePass], Statistics]


class Splits(NamedTuple):
    whole: TrainingRows
    #: All but the `held` rows, which the printed scores are of.
    rest: TrainingRows
    held: Source
    #: The same; or where those are the latest, all but some random rows, which the gate needs.
    for_gate: TrainingRows
    period: LatestPeriod | None

    @classmethod
    def of(cls, pipeline: Pipeline, source: Source, totals: Totals | None) -> Self:
        period = _latest_period(pipeline, source, totals)
        holdout: Holdout = period if period and not totals else RandomRows(pipeline.holdout)

        @cache
        def scanned(one_pass: OnePass) -> tuple[Statistics, ...]:
            if totals:
                return totals.statistics(one_pass, holdout)
            return (one_pass.statistics(source, holdout.is_held),)

        whole = TrainingRows(source, cache(lambda each: each.whole(scanned(each)[0])))
        for_gate = TrainingRows(
            holdout.rest(source), cache(lambda each: each.rest(scanned(each)[0]))
        )
        rest, held = for_gate, holdout.held(source)
        if totals and totals.period:
            earlier, held = totals.period_sources()
            rest = TrainingRows(earlier, cache(lambda each: each.whole(scanned(each)[1])))
        elif totals and period:
            earlier, held = period.rest(source), period.held(source)
            rest = TrainingRows(earlier, cache(lambda each: each.statistics(earlier)))
        return cls(whole, rest, held, for_gate, period)


def _latest_period(
    pipeline: Pipeline, source: Source, totals: Totals | None
) -> LatestPeriod | None:
    """None for rows that have no times, or all the same one."""
    if totals and totals.is_dated:
        return totals.period
    time = pipeline.data.time
    if time is None and not totals and source.schema.dates:
        # Random rows would reward a date feature for learning days that never come again.
        time = source.schema.dates[0]
    if time is None or not pipeline.holdout:
        return None
    ends = latest_period(source, partial(kept_column, time), pipeline.holdout)
    return ends and LatestPeriod(time, *ends)

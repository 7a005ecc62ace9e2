"""Fit feature steps on a source, and apply them to one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Source
from mtl_dask.features import Encoder, FeatureSettings, Summary
from mtl_dask.features.map_fitting import fit_map
from mtl_dask.features.roles import conformed, with_roles
from mtl_dask.features.sides import checked_sides
from mtl_dask.features.time_checks import require_times

Settings = FeatureSettings | Mapping[str, Any] | None


def summarise(source: Source, settings: Settings = None) -> Summary:
    """One pass for all that `Encoder.from_summary` needs. Summaries merge, and can be stored."""
    source = with_roles(source, FeatureSettings.of(settings))
    return scan(source, partial(Summary.of, source.schema), Summary.merge, "Surveying")


def fit_encoder(
    source: Source, settings: Settings = None, summary: Summary | None = None
) -> Encoder:
    """The feature steps for these rows. Given their summary, only a fitted map reads them."""
    settings = FeatureSettings.of(settings)
    source = with_roles(source, settings)
    if source.schema.tabular:
        summary = summary or summarise(source)
        encoder = Encoder.from_summary(summary, settings)
        require_times(source, encoder, summary)
    else:
        encoder = Encoder.of_numbers(source.schema, settings)
    if settings.map is None:
        return encoder
    numbers = replace(source.schema, numeric=encoder.numbers, categorical=(), dates=())
    filled = source.map(encoder.with_time).flat_map(Encoder(numbers, encoder.fills).encode, numbers)
    return replace(encoder, map=fit_map(filled, settings))


def encoded(source: Source, encoder: Encoder) -> Source:
    """The same rows, with X holding the encoded features."""
    source = conformed(source, encoder.schema)
    source = source.map(partial(checked_sides, source.schema))
    source = source.map(encoder.with_group_labels) if encoder.groups else source
    return source.flat_map(encoder.encode, encoder.encoded_schema(source.schema))

"""Fit a feature map to a source whose features are numbers with no gaps."""

from mtl_dask.data.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.features.maps import FeatureMap
from mtl_dask.features.settings import FeatureSettings


def fit_map(source: Source, features: FeatureSettings) -> FeatureMap:
    settings, names = features.map, source.schema.numeric
    assert settings is not None
    if not names:
        raise SettingsError("features.map applies to numeric columns, and the data has none")
    if settings.type == "chi2":
        return FeatureMap("chi2", settings.sample_steps, settings.normalize)
    if mixed := [name for name in features.shared_only if name in names]:
        raise SettingsError(f"{mixed[0]!r} cannot be shared only: the map mixes it with others")
    raise SettingsError("only the chi2 map is available")

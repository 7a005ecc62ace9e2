"""Fit a feature map to a source whose features are numbers with no gaps."""

from dataclasses import replace

import numpy as np
import scipy.linalg

from mtl_dask.core.block import Block
from mtl_dask.core.limits import require_memory
from mtl_dask.core.matrices import dense
from mtl_dask.engine.dask_chunks import with_known_chunks
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.lazy import map_rows
from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError, require_rows
from mtl_dask.features.constant import varies
from mtl_dask.features.maps import FeatureMap
from mtl_dask.features.settings import FeatureSettings, GaussianSettings, ReductionSettings
from mtl_dask.moments import Moments
from mtl_dask.moments.scanning import scan_moments

#: Up to so many columns, the directions come exactly from one pass that holds no rows.
EXACT_COLUMNS = 2048


def fit_map(source: Source, features: FeatureSettings) -> FeatureMap:
    settings, names = features.map, source.schema.numeric
    assert settings is not None
    if not names:
        raise SettingsError("features.map applies to numeric columns, and the data has none")
    if settings.type == "chi2":
        return FeatureMap("chi2", settings.sample_steps, settings.normalize)
    if mixed := [name for name in features.shared_only if name in names]:
        raise SettingsError(f"{mixed[0]!r} cannot be shared only: the map mixes it with others")
    if settings.type == "gaussian":
        return _gaussian(source, settings)
    if settings.components > len(names):
        raise SettingsError(
            f"features.map.components is {settings.components}, "
            f"but the data has {len(names)} numeric columns"
        )
    reduce = _exact_directions if len(names) <= EXACT_COLUMNS else _sketched_directions
    centre, directions = reduce(source, settings)
    # Signs are arbitrary, so fix them: coefficients then compare between fits.
    largest = np.abs(directions).argmax(axis=0)
    directions = directions * np.sign(directions[largest, np.arange(len(largest))])
    return FeatureMap(settings.type, centre=centre, matrix=directions)


def _gaussian(source: Source, settings: GaussianSettings) -> FeatureMap:
    from sklearn.kernel_approximation import RBFSampler

    moments, n = _pooled_moments(source), len(source.schema.numeric)
    mean, deviation = moments.mean_and_deviation()
    sampler = RBFSampler(
        gamma=settings.gamma or 1 / n, n_components=settings.components, random_state=settings.seed
    ).fit(np.zeros((1, n)))
    # A column that was constant says nothing about distance.
    centre = moments.origin + mean
    scale = np.divide(
        1, deviation, out=np.zeros(n), where=varies(centre, deviation, moments.origin)
    )
    matrix = sampler.random_weights_ * scale[:, None]
    return FeatureMap("gaussian", centre=centre, matrix=matrix, phase=sampler.random_offset_)


def _exact_directions(source: Source, settings: ReductionSettings) -> tuple[np.ndarray, np.ndarray]:
    moments = _pooled_moments(source)
    scatter, mean = moments.cells.matrices()[0], moments.origin + moments.cells.mean[0]
    if settings.type == "svd":
        scatter, mean = scatter + moments.cells.weight[0] * np.outer(mean, mean), 0 * mean
    leading = (len(mean) - settings.components, len(mean) - 1)
    return mean, scipy.linalg.eigh(scatter, subset_by_index=leading)[1][:, ::-1]


def _sketched_directions(
    source: Source, settings: ReductionSettings
) -> tuple[np.ndarray, np.ndarray]:
    """dask-ml's randomised solvers, which hold the rows between their passes."""
    from dask_ml.decomposition import PCA, TruncatedSVD

    n, count, seed = len(source.schema.numeric), settings.components, settings.seed
    rows = with_known_chunks(map_rows(source, _dense_features, np.empty((0, n))))
    if count > len(rows):
        raise SettingsError(f"features.map.components is {count}, but there are {len(rows)} rows")
    if current_client() is None:
        remedy = "Run it on a cluster, or fit on a sample of the rows."
        require_memory(2 * rows.nbytes, f"Reducing {len(rows):,} rows of {n:,} columns", remedy)
    if settings.type == "pca":
        pca = PCA(count, svd_solver="randomized", iterated_power=4, random_state=seed).fit(rows)
        return np.asarray(pca.mean_), pca.components_.T
    svd = TruncatedSVD(count, algorithm="randomized", n_iter=4, random_state=seed).fit(rows)
    return np.zeros(n), svd.components_.T


def _pooled_moments(source: Source) -> Moments:
    moments = scan_moments(source.map(_as_one_cell), classes=True)
    require_rows(len(moments.cells))
    return moments


def _as_one_cell(block: Block) -> Block:
    return replace(block, y=np.zeros(len(block), np.int64), task=None, offset=None)


def _dense_features(block: Block) -> np.ndarray:
    X = dense(block.X)
    block.require(np.isfinite(X).all(axis=1), "a feature is NaN or infinite")
    return X

"""Connect to a pipeline's cluster, whose workers must reach its files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.pipeline.config import inputs
from mtl_dask.pipeline.config.spec import Pipeline
from mtl_dask.storage.folder import Folder


def on_cluster(
    pipeline: Pipeline,
    cluster: ClusterSettings | None,
    reads: Sequence[str],
    writes: Sequence[str] = (),
    *,
    drives: bool = False,
) -> AbstractContextManager[Any]:
    """Gives the client, or None without a cluster."""
    if cluster is None:
        return nullcontext()
    # Importing distributed takes longer than a small run on threads.
    from mtl_dask.cluster.checks import Places
    from mtl_dask.cluster.connection import connected

    options = inputs.read_options(pipeline).storage_options
    sources = [Folder.at(place, options) for place in reads]
    places = Places(sources, [inputs.folder(pipeline, place) for place in writes])
    return connected(cluster, places, drives=drives)

"""Our own store: immutable zarr segments, and numbered manifests that say which ones count."""

from mtl_dask.io.store.ingest import Update, pending_files, update_store
from mtl_dask.io.store.manifest import Manifest, StoredFile, is_store, read_manifest
from mtl_dask.io.store.pruning import prune
from mtl_dask.io.store.reading import store_source
from mtl_dask.io.store.segment import Segment

__all__ = [
    "Manifest",
    "Segment",
    "StoredFile",
    "Update",
    "is_store",
    "pending_files",
    "prune",
    "read_manifest",
    "store_source",
    "update_store",
]

"""Our own store: immutable zarr segments, and numbered manifests that say which ones count."""

from mtl_dask.data.store.ingest import Update, pending_files, update_store
from mtl_dask.data.store.manifest import Manifest, StoredFile, is_store, read_manifest
from mtl_dask.data.store.pruning import prune
from mtl_dask.data.store.reading import store_source
from mtl_dask.data.store.segment import Segment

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

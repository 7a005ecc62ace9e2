"""An object store as zarr sees it."""

from collections.abc import AsyncGenerator

import obstore
from zarr.storage import ObjectStore


class ZarrObjectStore(ObjectStore):
    async def list_dir(self, prefix: str) -> AsyncGenerator[str, None]:
        """zarr's own takes a folder's marker for a member of that folder."""
        listing = await obstore.list_with_delimiter_async(self.store, prefix)
        for path in (*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])):
            if path != prefix.rstrip("/"):
                yield path.rpartition("/")[2]

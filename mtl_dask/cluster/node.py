"""What a scheduler or worker is asked before a run.

These run on a node's event loop, so each hands its work to a thread. Those that are given places
return their problems, because Dask logs the arguments of a call that raises.
"""

import asyncio
import hashlib
import os
import platform
from collections.abc import Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import obstore

from mtl_dask.errors import first_line
from mtl_dask.storage.folder import Folder

#: How many parts of each version must agree, since objects of these libraries travel as pickles.
AGREEMENT = {
    **dict.fromkeys(["mtl-dask", "dask", "distributed"], 9),
    **dict.fromkeys(["Python", "zarr"], 2),
    **dict.fromkeys(["numpy", "pandas", "scipy", "scikit-learn"], 1),
    **dict.fromkeys(["numba", "obstore", "pyarrow"], 0),
}
#: The key of the digest that tells apart two builds with one version number.
SOURCE = "source"
STORAGE_SECONDS = 30


@cache
def versions() -> dict[str, str]:
    """Kept from the first call, as this process keeps the modules that it has imported."""
    found = {"Python": platform.python_version(), SOURCE: _source_digest()}
    for name in AGREEMENT.keys() - found.keys():
        for distribution in metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


async def describe() -> dict[str, str]:
    return await asyncio.to_thread(versions)


async def warm_up() -> None:
    """A scheduler unpickles tasks on its event loop, which their imports would hold for seconds."""
    for module in ("mtl_dask.moments.scanning", "mtl_dask.io.store"):
        await asyncio.to_thread(import_module, module)


async def look_at(places: Sequence[Folder], markers: Sequence[Path]) -> list[bool | str]:
    """For each place and then each marker: whether it is there, or what stands in the way."""

    async def answer(place: Folder | Path) -> bool | str:
        try:
            return await asyncio.wait_for(asyncio.to_thread(_is_there, place), STORAGE_SECONDS)
        except TimeoutError:
            return f"no answer in {STORAGE_SECONDS} s"
        except Exception as error:
            return first_line(error)

    return list(await asyncio.gather(*map(answer, places), *map(answer, markers)))


def _is_there(place: Folder | Path) -> bool | str:
    if isinstance(place, Path):
        return place.exists() and (os.access(place.parent, os.W_OK) or "it may not write there")
    if not place.is_local:
        listing = obstore.list(place.store, chunk_size=1)
        return place.is_file() or bool(next(listing, None))
    path = Path(place.address)
    if path.is_dir():
        # An empty folder is what a volume that is not mounted looks like.
        with os.scandir(path) as entries:
            return any(entries)
    return path.exists() and (os.access(path, os.R_OK) or "it may not read that")


def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]

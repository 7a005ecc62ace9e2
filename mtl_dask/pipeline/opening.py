"""From what is typed on a command line to a work directory or a model."""

from mtl_dask.errors import SettingsError
from mtl_dask.model import Model, read_model
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.registry.versions import Registry
from mtl_dask.pipeline.registry.workdir import Workdir, is_workdir
from mtl_dask.storage.folder import Folder


def open_workdir(location: str) -> Workdir:
    """By its path or URL, or by its pipeline's file, which also gives the storage options."""
    if not is_pipeline(location):
        return Workdir.open(Folder.at(location))
    pipeline = load_pipeline(location)
    if pipeline.workdir is None:
        raise SettingsError(f"{location} has no workdir")
    return Workdir.open(Folder.at(pipeline.workdir, pipeline.storage_options))


def open_model(location: str, number: int | None = None) -> tuple[Model, int | None]:
    """A saved model; or a work directory's champion or numbered version, and its number."""
    if is_pipeline(location) or is_workdir(Folder.at(location)):
        registry = Registry(open_workdir(location).registry)
        version = registry.find(number)
        return registry.model(version), version.number
    if number is not None:
        raise SettingsError(f"{location} is no work directory, so it has no versions")
    return read_model(Folder.at(location)), None


def is_pipeline(location: str) -> bool:
    return location.lower().endswith((".yaml", ".yml"))

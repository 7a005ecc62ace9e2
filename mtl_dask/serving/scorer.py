"""A model that is ready to score, and may follow the place that it came from."""

import os
import threading
import time
import warnings
from collections.abc import Mapping
from functools import cached_property
from math import inf
from typing import Any, Self

import numpy as np

from mtl_dask.errors import SettingsError, StaleModelWarning, one_line
from mtl_dask.serving.outputs import Output, Rows
from mtl_dask.serving.places import folder_at, read_formula
from mtl_dask.storage.model_files import HEADER, ReadableFolder, blaming, champion, read_header


class _Loaded:
    """All that belongs to one model, so that a call never sees parts of two."""

    def __init__(self, folder: ReadableFolder, version: int | None) -> None:
        self.model, header = read_formula(folder)
        self.version, self.arrays = version, header["arrays"]
        with blaming(folder / HEADER):
            self.predictions = Output(
                self.model.formula, self.model.predictions, self.model.classes
            )

    @cached_property
    def decisions(self) -> Output:
        if self.model.classes is None:
            raise SettingsError("decision_function is for classifiers: use predict")
        return Output(self.model.formula, self.model.decisions)

    @cached_property
    def probabilities(self) -> Output:
        if self.model.probabilities is None:
            raise SettingsError("this model gives no probabilities")
        return Output(self.model.formula, self.model.probabilities)


class Scorer:
    """Gives the results of the estimator that was saved. Any number of threads may share one.

    Rows are a dict, which gives one result, or a list of dicts or a dict of arrays, which give an
    array. A gap is None or NaN, and columns that the model does not use are ignored.
    """

    def __init__(self, folder: ReadableFolder, follow: float = inf) -> None:
        self._folder, self._interval = folder, follow
        self._loaded, self._refreshing = _Loaded(*champion(folder)), threading.Lock()
        self._due = time.monotonic() + follow

    @classmethod
    def load(
        cls,
        location: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        *,
        follow: bool | float = False,
    ) -> Self:
        """A saved model, or a work directory's champion.

        With `follow`, a call first looks for another model there if the last look was so many
        seconds ago. True means one second.
        """
        if not follow >= 0:
            raise SettingsError(f"follow is True, False or a number of seconds, not {follow!r}")
        return cls(folder_at(location, storage_options), inf if follow is False else float(follow))

    def predict(self, rows: Rows) -> Any:
        return self._current().predictions(rows)

    def predict_proba(self, rows: Rows) -> np.ndarray:
        """One column for each class; after a 2-D y, the positive class's for each task."""
        return self._current().probabilities(rows)

    def decision_function(self, rows: Rows) -> Any:
        """Positive for the second of two classes, else one column per class."""
        return self._current().decisions(rows)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that a row must have."""
        return self._current().predictions.columns

    @property
    def classes(self) -> np.ndarray | None:
        return self._current().model.classes

    @property
    def version(self) -> int | None:
        """The champion's number, where it came from a work directory."""
        return self._current().version

    def refresh(self) -> bool:
        """Take up the model that is there now. Returns whether that is another one."""
        with self._refreshing:
            return self._refresh()

    def _refresh(self) -> bool:
        folder, version = champion(self._folder)
        # No two saves use one name for their arrays.
        found = (version, (read_header(folder) or {}).get("arrays"))
        if changed := found != (self._loaded.version, self._loaded.arrays):
            self._loaded = _Loaded(folder, version)
        return changed

    def _current(self) -> _Loaded:
        # While one thread loads, the others go on with the model in hand.
        if time.monotonic() >= self._due and self._refreshing.acquire(blocking=False):
            try:
                self._refresh()
            except Exception as error:
                message = f"still scoring with the model loaded earlier: {one_line(error)}"
                warnings.warn(message, StaleModelWarning, stacklevel=3)
            finally:
                self._due = time.monotonic() + self._interval
                self._refreshing.release()
        return self._loaded

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the model again, from the same place."""
        return type(self), (self._folder, self._interval)

"""What the solver asks of the data, and what it is told. Losses are weighted sums over rows."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from mtl_dask.model import Coefficients
from mtl_dask.moments import Cells
from mtl_dask.solvers.sparse.losses import Loss

Result = TypeVar("Result")
#: `map`, perhaps on threads.
Each = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


class Scaling(NamedTuple):
    """The solver sees features as (x − centre) · scale, and targets less `level`."""

    centre: np.ndarray
    #: Zero for a constant feature.
    scale: np.ndarray
    level: np.ndarray

    def coefficients(self, point: np.ndarray) -> Coefficients:
        slopes = point[..., :-1] * self.scale
        return Coefficients(slopes, point[..., -1] + self.level - slopes @ self.centre)

    def point(self, coefficients: Coefficients) -> np.ndarray:
        slopes, intercepts = coefficients
        scaled = np.divide(slopes, self.scale, out=np.zeros(slopes.shape), where=self.scale > 0)
        return np.dstack([scaled, intercepts + slopes @ self.centre - self.level])


class Curvature(NamedTuple):
    """The moments of some features under curvature weights, for each (task, output) in turn."""

    columns: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def of(
        cls, cells: Cells, origin: np.ndarray, columns: np.ndarray, scaling: Scaling
    ) -> "Curvature":
        """From the moments of those columns in their own units, less `origin`."""
        scale, scatter = scaling.scale[columns], cells.matrices()
        scatter *= np.outer(scale, scale)
        mean = (cells.mean + (origin - scaling.centre[columns])) * scale
        return cls(columns, cells.weight, mean, scatter)

    def over(self, divisor: float) -> "Curvature":
        if divisor == 1:
            return self
        return self._replace(weight=self.weight / divisor, scatter=self.scatter / divisor)


@dataclass(frozen=True)
class LossRequest:
    """The loss and its gradient at a point, on all rows but those of one fold."""

    loss: Loss
    point: np.ndarray
    fold: int | None = None
    #: The features over which the curvature is wanted too.
    columns: np.ndarray | None = None
    #: With these, it asks instead for the loss at point + length · step, for each length.
    step: np.ndarray | None = None
    lengths: Sequence[float] = ()

    @property
    def nbytes(self) -> int:
        """What the sums for its answer take."""
        width = 0 if self.columns is None else len(self.columns)
        return self.point.nbytes + Cells.projected_bytes(self.point[..., 0].size, width)


class LocalLoss(NamedTuple):
    value: float
    #: The sums of `Loss.bounds`.
    exact: float
    tangent: float
    #: The value on the fold that was left out.
    held_out: float
    #: (tasks, outputs, features + 1)
    gradient: np.ndarray
    curvature: Curvature | None


class Oracle(Protocol):
    #: Whether a pass reads the data from storage, so that few passes matter most.
    costly: bool
    #: How often it has gone through the rows.
    passes: int
    each: Each

    def answer(self, requests: Sequence[LossRequest]) -> list[Any]:
        """A `LocalLoss` for each request, or the losses at its lengths."""


#: A computation that stops whenever it needs the data, so that many can share each pass.
SolverCoroutine = Generator[LossRequest, Any, Result]


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


def together(
    oracle: Oracle,
    solvers: Sequence[SolverCoroutine[Result]],
) -> list[Result]:
    """Run solvers to their ends, answering one request of each in every pass."""
    results: list[Any] = [None] * len(solvers)

    def resume(pair: tuple[int, Any]) -> tuple[int, LossRequest | None]:
        number, answer = pair
        try:
            return number, solvers[number].send(answer)
        except StopIteration as stop:
            results[number] = stop.value
            return number, None

    answers: list[tuple[int, Any]] = [(number, None) for number in range(len(solvers))]
    while asked := {number: request for number, request in oracle.each(resume, answers) if request}:
        answers = list(zip(asked, oracle.answer(list(asked.values())), strict=True))
    return results

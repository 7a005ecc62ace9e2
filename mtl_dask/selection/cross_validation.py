"""Splits into training and held-out folds, and the walk along paths of ever weaker penalties."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Penalty = TypeVar("Penalty")

FOLDS = 5


class Split(NamedTuple):
    training: list[int]
    held_out: int


def each_against_the_rest(fold: np.ndarray) -> list[Split]:
    folds = np.unique(fold)
    return [Split(folds[folds != each].tolist(), each) for each in folds if len(folds) > 1]


def each_after_the_last(fold: np.ndarray) -> list[Split]:
    folds = np.unique(fold)
    return [Split(folds[folds < each].tolist(), each) for each in folds[1:]]


class Trial(NamedTuple):
    path: int
    loss: float
    is_best_so_far: bool


def follow_paths(
    paths: Sequence[Sequence[Penalty]],
    held_out_losses: Callable[[Mapping[int, Penalty]], Sequence[float]],
    has_ended: Callable[[int, list[float]], bool],
    tie: float = 1e-9,
) -> Iterator[tuple[Penalty, Trial]]:
    """Try the next penalty of all paths at once, until the losses along each say that it has ended.

    Both functions are told the paths' numbers. Losses within the share `tie` are equal, whatever
    the rounding, and the earlier penalty wins.
    """
    losses: dict[int, list[float]] = {number: [] for number in range(len(paths))}
    least = np.inf
    while penalties := {number: paths[number][len(own)] for number, own in losses.items()}:
        for number, loss in zip(penalties, held_out_losses(penalties), strict=True):
            if is_best := loss < least * (1 - tie):
                least = loss
            yield penalties[number], Trial(number, loss, is_best)
            losses[number].append(loss)
            if len(losses[number]) == len(paths[number]) or has_ended(number, losses[number]):
                del losses[number]


def has_stalled(losses: Sequence[float], patience: int, share: float) -> bool:
    """Whether the last few have all failed to cut this share from the least before them."""
    return min(losses[-patience:]) >= min(losses[:-patience], default=np.inf) * (1 - share)

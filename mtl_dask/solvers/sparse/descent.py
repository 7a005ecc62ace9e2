"""Minimise a quadratic for each task plus the dirty norm, which ties the tasks together.

Coordinate descent over features finds which weights are zero, at their feature's level, or free.
Once that pattern holds, the problem is one linear system, which ends what correlated features
would make a crawl.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mtl_dask.kernels.batched import solve_ridge
from mtl_dask.kernels.compilation import kernel
from mtl_dask.solvers.sparse.interior import interior_point

#: Rounds of sweeps and pattern steps: in all, and before the interior-point method is called in.
ROUNDS, QUICK_ROUNDS = 8, 3


class DirtyNorm(NamedTuple):
    #: λ_b / λ_s
    ratio: float
    #: λ_s for each feature.
    l1_weight: np.ndarray

    def level(self, size: np.ndarray) -> np.ndarray:
        """Each feature's m: the size that fewer than `ratio` tasks exceed."""
        rank = len(size) - int(np.ceil(self.ratio))
        return np.zeros(size.shape[1]) if rank < 0 else np.partition(size, rank, axis=0)[rank]

    def value(self, slopes: np.ndarray) -> float:
        size = np.abs(slopes)
        level = self.level(size)
        return float(
            self.l1_weight @ (self.ratio * level + np.maximum(size - level, 0).sum(axis=0))
        )


def descend(
    norm: DirtyNorm,
    start: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    rounding: np.ndarray,
    precision: float,
) -> np.ndarray:
    """The best (tasks, features) slopes, to within `precision` of the penalties' own size."""
    slopes, gradient = start.copy(), gradient.copy()
    diagonal = np.einsum("tjj->jt", hessian)
    # A feature that is constant within a task can only repeat its intercept.
    diagonal = np.ascontiguousarray(np.where(diagonal > rounding.T, diagonal, 0))
    # Sweeps get about the time that a linear solve takes.
    sweeps = 10 + slopes.shape[1] // 8 + min(300, 10**6 // hessian.size)
    for number in range(ROUNDS):
        if number == QUICK_ROUNDS:
            with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
                inner = interior_point(slopes, gradient * (diagonal.T > 0), hessian, *norm)
                _improve(norm, slopes, gradient, hessian, inner, 1e-9)
        if _sweep(
            slopes, gradient, hessian, diagonal, norm.ratio, norm.l1_weight, precision, sweeps
        ):
            break
        for _ in range(8):
            if not _follow_pattern(norm, slopes, gradient, hessian, diagonal.T > 0):
                break
    return slopes


def _follow_pattern(
    norm: DirtyNorm,
    slopes: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    varies: np.ndarray,
) -> bool:
    """Step toward the best slopes of the present pattern, in place. Says if its edge was met."""
    size, sign = np.abs(slopes), np.sign(slopes)
    level = norm.level(size)
    above, inside = size > level, (size < level) & varies
    tie = sign * (size == level)
    own, common = _pattern_step(
        hessian,
        above | inside,
        tie,
        gradient + norm.l1_weight * sign * above,
        (tie * gradient).sum(axis=0) + norm.l1_weight * (norm.ratio - above.sum(axis=0)),
    )
    # How fast each weight closes on its level, and each level on zero.
    with np.errstate(divide="ignore", invalid="ignore"):
        rates = [
            ((common - sign * own) / (size - level))[above],
            np.maximum((own - common) / (level - slopes), (-own - common) / (level + slopes))[
                inside
            ],
            (-common / level)[level > 0],
        ]
    edge = 1 / max(1.0, *(rate.max(initial=0) for rate in rates))
    for length in [*(each for each in (1.0, 0.3, 0.1) if each > edge), min(1, edge * (1 + 1e-9))]:
        top, moved = np.maximum(level + length * common, 0), slopes + length * own
        moved = np.where(above, sign * np.maximum(sign * moved, top), np.clip(moved, -top, top))
        moved = np.where(tie != 0, tie * top, moved)
        if _improve(norm, slopes, gradient, hessian, moved, 1e-14):
            return edge < 1
    return False


def _improve(
    norm: DirtyNorm,
    slopes: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    moved: np.ndarray,
    allowance: float,
) -> bool:
    """Go to `moved`, in place, unless that raises the objective."""
    change = moved - slopes
    linear = (hessian @ change[..., None])[..., 0]
    after = np.vdot(gradient + 0.5 * linear, change) + norm.value(moved)
    if better := bool(after <= norm.value(slopes) * (1 + allowance)):
        slopes[:] = moved
        gradient += linear
    return better


def _pattern_step(
    hessian: np.ndarray, free: np.ndarray, tie: np.ndarray, own: np.ndarray, common: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's step in the free weights and in the levels, whose gradients are given.

    Each task's free weights are eliminated, which leaves one small system for the levels.
    """
    task, tied = np.arange(len(free))[:, None], np.flatnonzero(tie.any(axis=0))
    # Each task's free weights come first; tasks that have fewer are padded with idle ones.
    order = np.argsort(~free, axis=1, kind="stable")[:, : max(1, free.sum(axis=1).max())]
    real, signs, rows = free[task, order], tie[:, None, tied], hessian[task, order]
    rows *= real[..., None]
    matrices = np.take_along_axis(rows, order[:, None, :], axis=2) * real[:, None, :]
    sides = np.dstack([rows[..., tied] * signs, own[task, order] * real])
    solved = _solve(matrices, sides)
    own_step, common_step = np.zeros(free.shape), np.zeros(free.shape[1])
    if len(tied):
        explained = np.tensordot(sides[..., :-1], solved, ((0, 1), (0, 1)))
        between = hessian.take(tied, axis=1).take(tied, axis=2)
        matrix = np.einsum("tij,ti,tj->ij", between, tie[:, tied], tie[:, tied])
        side = explained[:, -1] - common[tied]
        floor = 1e-11 * np.diag(matrix) + (np.diag(matrix) <= 0)
        common_step[tied] = np.linalg.solve(matrix - explained[:, :-1] + np.diag(floor), side)
    own_step[task, order] -= real * (solved[..., -1] + solved[..., :-1] @ common_step[tied])
    return own_step, common_step


def _solve(matrices: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Singular systems get a long step along their null space, which the pattern's edge cuts."""
    index = np.arange(matrices.shape[1])
    diagonal = matrices[:, index, index]
    matrices[:, index, index] = np.where(diagonal > 0, diagonal * (1 + 1e-11), 1.0)
    return solve_ridge(matrices, np.zeros(len(index)), sides)


@kernel
def _sweep(
    slopes: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    diagonal: np.ndarray,
    ratio: float,
    l1_weight: np.ndarray,
    precision: float,
    sweeps: int,
) -> bool:
    """Minimise exactly over one feature at a time, in place, and say whether that has settled."""
    tasks, width = slopes.shape
    linear, levels = np.empty(tasks), np.zeros(width)
    for _ in range(sweeps):
        worst = 0.0
        for j in range(width):
            curve = diagonal[j]
            for t in range(tasks):
                linear[t] = curve[t] * slopes[t, j] - gradient[t, j] if curve[t] > 0 else 0.0
            level = levels[j] = _level(linear, curve, l1_weight[j], ratio * l1_weight[j], levels[j])
            largest, total = 0.0, 0.0
            for t in range(tasks):
                new = _shrunk(linear[t], curve[t], l1_weight[j], level)
                change = new - slopes[t, j]
                if change != 0:
                    slopes[t, j] = new
                    row, out = hessian[t, j], gradient[t]
                    for k in range(width):
                        out[k] += change * row[k]
                    largest = max(largest, abs(change) * curve[t])
                    total += abs(change) * curve[t]
            worst = max(worst, max(largest, total / ratio) / l1_weight[j])
        if worst <= precision:
            return True
    return False


@kernel
def _shrunk(linear: float, curve: float, l1_weight: float, level: float) -> float:
    """A weight is free up to its feature's level, and soft-thresholded beyond it."""
    size = abs(linear)
    if size == 0 or (level == 0 and size <= l1_weight):
        return 0.0
    return math.copysign(max(min(size / curve, level), (size - l1_weight) / curve), linear)


@kernel
def _level(linear: np.ndarray, curve: np.ndarray, cap: float, budget: float, guess: float) -> float:
    """The m ≥ 0 at which Σ clip(|linear| − curve · m, 0, cap) falls to the budget."""
    total = 0.0
    for t in range(len(linear)):
        total += min(abs(linear[t]), cap)
    if total <= budget * (1 + 1e-13):
        return 0.0
    low, high = 0.0, 0.0
    for t in range(len(linear)):
        if curve[t] > 0:
            high = max(high, abs(linear[t]) / curve[t])
    level = guess if guess < high else 0.0
    # The sum is piecewise linear, so Newton's method ends exactly; bisection keeps it safe.
    for _ in range(100):
        excess, rate = -budget, 0.0
        for t in range(len(linear)):
            share = abs(linear[t]) - curve[t] * level
            excess += min(max(share, 0.0), cap)
            rate += curve[t] if 0 < share <= cap else 0.0
        if abs(excess) <= 1e-13 * budget + 4e-16 * rate * level or high - low <= 4e-16 * high:
            break
        low, high = (level, high) if excess > 0 else (low, level)
        level = level + excess / rate if rate > 0 else high
        if not low < level < high:
            level = (low + high) / 2
    return level

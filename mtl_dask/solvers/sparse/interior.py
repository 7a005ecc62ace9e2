"""An interior-point method for the quadratic under the dirty norm, for when descent crawls.

    minimise  q(θ) + Σⱼ λⱼ (ratio · mⱼ + Σₜ sₜⱼ)   with  m + s ∓ θ ≥ 0,  s ≥ 0,  m ≥ 0

Collinear features leave directions along which only the penalty changes, with a kink for every
task. This takes a few dozen steps however many kinks there are, but its zeros are not exact.
"""

from collections.abc import Callable

import numpy as np

STEPS = 60

#: From the wanted change in each slack × multiplier, over that slack: the steps in all three.
Direction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def interior_point(
    start: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    ratio: float,
    l1_weight: np.ndarray,
) -> np.ndarray:
    """Mehrotra's predictor and corrector, from the gradient at `start`."""
    tasks, slopes = len(start), start.copy()
    room = np.abs(start).max() + np.abs(gradient).max() / np.einsum("tjj->tj", hessian).max()
    # Rows: m + s − θ, m + s + θ and s for each task, then m. `dual` holds their multipliers.
    own, level = np.full(start.shape, room), np.full(len(l1_weight), room)
    slack = np.vstack([2 * room - start, 2 * room + start, own, level])
    share = np.broadcast_to(l1_weight * min(1, ratio / tasks) / 3, start.shape)
    dual = np.vstack(
        [share, share, l1_weight - 2 * share, ratio * l1_weight - 2 * share.sum(axis=0)]
    )
    infeasibility = 1.0
    for _ in range(STEPS):
        gap = np.vdot(slack, dual)
        penalty = l1_weight @ (ratio * slack[-1] + slack[2 * tasks : -1].sum(axis=0))
        if gap <= 1e-11 * penalty and infeasibility <= 1e-11:
            break
        model_gradient = gradient + (hessian @ (slopes - start)[..., None])[..., 0]
        direction = _factorise(
            hessian, model_gradient + dual[:tasks] - dual[tasks : 2 * tasks], dual / slack
        )
        _, slack_step, dual_step = direction(-dual)
        length = _longest(slack, slack_step, dual, dual_step)
        reached = np.vdot(slack + length * slack_step, dual + length * dual_step)
        aim = min(reached / gap, 1) ** 3 * gap / slack.size
        step, slack_step, dual_step = direction((aim - slack_step * dual_step) / slack - dual)
        length = 0.99 * _longest(slack, slack_step, dual, dual_step)
        slopes += length * step
        slack, dual = slack + length * slack_step, dual + length * dual_step
        infeasibility *= 1 - length
    return slopes


def _factorise(
    hessian: np.ndarray, residual: np.ndarray, barrier_curvature: np.ndarray
) -> Direction:
    """Eliminate s, then each task's θ, which leaves one system for the levels m."""
    (upper, lower, own), index = np.split(barrier_curvature[:-1], 3), np.arange(hessian.shape[1])
    both, imbalance, total = upper + lower, upper - lower, upper + lower + own
    link = imbalance * own / total
    matrices = hessian.copy()
    matrices[:, index, index] *= 1 + 1e-13
    matrices[:, index, index] += (4 * upper * lower + both * own) / total
    inverses = np.linalg.inv(matrices)
    diagonal = (1 + 1e-15) * (barrier_curvature[-1] + (own * both / total).sum(axis=0))
    levels = np.linalg.inv(np.diag(diagonal) - np.einsum("ti,tij,tj->ij", link, inverses, link))

    def solve(sides: np.ndarray) -> np.ndarray:
        return (inverses @ sides[..., None])[..., 0]

    def direction(wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        on_upper, on_lower, on_own = np.split(wanted[:-1], 3)
        spare = (on_upper + on_lower + on_own) / total
        side = on_lower - on_upper - residual + imbalance * spare
        level = levels @ (wanted[-1] + (own * spare - on_own + link * solve(side)).sum(axis=0))
        step = solve(side + link * level)
        extra = spare + (imbalance * step - both * level) / total
        slack = np.vstack([level + extra - step, level + extra + step, extra, level])
        return step, slack, wanted - barrier_curvature * slack

    return direction


def _longest(
    slack: np.ndarray, slack_step: np.ndarray, dual: np.ndarray, dual_step: np.ndarray
) -> float:
    """The longest step, up to a whole one, that keeps both positive."""
    return 1 / max(1.0, (-slack_step / slack).max(), (-dual_step / dual).max())

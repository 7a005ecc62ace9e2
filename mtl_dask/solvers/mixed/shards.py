"""Solve the proximal problem on the workers that hold its moments.

Only the shared system and the coefficients travel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, Self, TypeVar

import numpy as np

from mtl_dask.core.threads import serial_blas
from mtl_dask.engine.source import chained
from mtl_dask.model import Coefficients
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.problem import Scaling, Structure
from mtl_dask.solvers.mixed.proximal import Absorbed, MomentProblem, TaskBatch
from mtl_dask.solvers.mixed.targets import ClassWeight, with_targets

Result = TypeVar("Result")


@dataclass(frozen=True)
class Shards:
    """Moments on a cluster, no task in more than one shard."""

    client: Any
    futures: list[Any]
    #: Every task's and class's weight and row count, with no columns.
    outline: Moments
    #: For each of the sorted tasks, its position when the shards are laid end to end.
    order: np.ndarray

    @classmethod
    def of(cls, client: Any, futures: list[Any]) -> Self:
        outlines = client.gather(client.map(Moments.outline, futures))
        filled = [number for number, outline in enumerate(outlines) if len(outline.cells)]
        whole = Moments.merge(outlines)
        places = [np.searchsorted(whole.tasks, outlines[number].tasks) for number in filled]
        order = np.argsort(np.concatenate([np.empty(0, int), *places]))
        return cls(client, [futures[number] for number in filled], whole, order)

    def map(self, work: Callable[[Moments], Result]) -> list[Result]:
        return list(self.client.gather(self.client.map(work, self.futures, pure=False)))

    def sample(self) -> Moments:
        """One shard, which is a random sample of the tasks."""
        return self.futures[0].result().with_classes(self.outline.classes)

    def problem(self, structure: Structure, class_weight: ClassWeight) -> "ShardedProblem":
        weigh = partial(_weighted, self.outline.classes, class_weight)
        plain, weighted = zip(*self.map(partial(_totals, weigh)), strict=True)
        pooled = Moments.merge(weighted)
        whole = MomentProblem.of(pooled, Scaling.of(Moments.merge(plain)), structure)
        return ShardedProblem(**vars(whole), shards=self, weigh=weigh, origin=pooled.origin)


@dataclass(frozen=True)
class ShardedProblem(MomentProblem):
    """Its own `cells` hold all rows as one; those of the tasks are in the shards."""

    shards: Shards
    weigh: Callable[[Moments], Moments]
    origin: np.ndarray

    @property
    def n_tasks(self) -> int:
        return len(self.shards.order)

    def sample(self) -> Any:
        shard = _shard_problem(self._whole, self.weigh, self.origin, self.shards.sample())
        return shard.sample()

    def solve(self, rho: float, nus: Sequence[float]) -> list[Coefficients]:
        order = np.append(self.shards.order, -1)
        return [each.of_tasks(order) for each in super().solve(rho, nus)]

    def absorb(self, rho: float) -> Absorbed:
        return Absorbed.merge(self._on_shards(methodcaller("absorb", rho)))

    def map_batches(self, rho: float, work: Callable[[TaskBatch], Result]) -> list[Result]:
        return chained(self._on_shards(methodcaller("map_batches", rho, work)))

    def pooled(self) -> Any:
        return self._whole.pooled()

    @property
    def _whole(self) -> MomentProblem:
        return MomentProblem(*(getattr(self, name) for name in MomentProblem.__dataclass_fields__))

    def _on_shards(self, work: Callable[[MomentProblem], Any]) -> list[Any]:
        prepare = partial(_shard_problem, self._whole, self.weigh, self.origin)
        return self.shards.map(partial(_work_on, prepare, work))


def _weighted(classes: np.ndarray, class_weight: ClassWeight, shard: Moments) -> Moments:
    shard = shard.with_classes(classes).collapsed(classes=False)
    return with_targets(shard, class_weight).collapsed()


def _totals(weigh: Callable[[Moments], Moments], shard: Moments) -> list[Moments]:
    return [shard.as_one_task(), weigh(shard).as_one_task()]


def _shard_problem(
    whole: MomentProblem, weigh: Callable[[Moments], Moments], origin: np.ndarray, shard: Moments
) -> MomentProblem:
    shard = weigh(shard)
    shift = whole.shift + (shard.origin - origin)
    return replace(whole, cells=shard.cells, shift=shift, observations=shard.observations)


def _work_on(prepare: Callable[[Moments], Any], work: Callable[[Any], Any], shard: Moments) -> Any:
    with serial_blas():
        return work(prepare(shard))

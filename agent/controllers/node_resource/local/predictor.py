"""Predicts how much of their requests prod pods will leave unused, which is what mid sells. Pure.

It keeps decaying histograms of each prod pod, of all of them together and of the rest of the host.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Annotated

from msgspec import Meta, Struct

from agent.controllers.node_resource.amounts import CPU, MEMORY, Amount
from agent.controllers.node_resource.local.sampling import Load, summed

# All of these are koordlet's. Pairs are (CPU, memory).
FIRST_BUCKET = (25, 5 * 2**20)
BUCKET_GROWTH = 1.05
HALF_LIFE_SECONDS = (12 * 3600, 24 * 3600)
PERCENTILE = (0.95, 0.98)
SAFETY_FACTOR = 1.1
NEGLIGIBLE_WEIGHT = 1e-4
FORGET_SECONDS = 30 * 60
COLD_START_SECONDS = 24 * 3600

# No pod's UID has a space in it.
ALL_PROD, SYSTEM = "prod pods", "the system"

# (bucket, weight) pairs in order. The bounds keep a damaged state file from being loaded.
Bucket = tuple[Annotated[int, Meta(ge=0, le=1000)], Annotated[float, Meta(gt=0, le=1e9)]]
Histogram = Annotated[tuple[Bucket, ...], Meta(min_length=1)]


class History(Struct, frozen=True, rename="camel"):
    updated_at: float
    histograms: tuple[Histogram, Histogram]


class ProdPod(Struct, frozen=True):
    uid: str
    created_at: float
    request: Amount


def observe(
    histories: Mapping[str, History], pods: Mapping[str, Load], system: Load, now: float
) -> dict[str, History]:
    """Add the loads of the prod pods, by UID, and forget what has long had no sample."""
    # Samples come first: after a long stop, what is still running keeps its history.
    loads = {**pods, ALL_PROD: summed(pods.values()), SYSTEM: system}
    added = {name: _with(histories.get(name), load, now) for name, load in loads.items()}
    kept = {name: h for name, h in histories.items() if now - h.updated_at <= FORGET_SECONDS}
    return kept | added


def reclaimable(
    histories: Mapping[str, History], pods: Collection[ProdPod], allocatable: Amount, now: float
) -> Amount:
    """`pods` are the measured prod pods that are not terminating."""
    if ALL_PROD not in histories or SYSTEM not in histories:
        return Amount()
    warm = [p for p in pods if now - p.created_at > COLD_START_SECONDS and p.uid in histories]

    def of(resource: int) -> int:
        room = allocatable[resource]
        peaks = [(p.request[resource], peak(resource, histories[p.uid])) for p in warm]
        by_pod = min(
            sum(max(0, request - top) for request, top in peaks),
            room - sum(top for _, top in peaks),
        )
        together = peak(resource, histories[ALL_PROD], histories[SYSTEM])
        by_class = min(sum(p.request[resource] for p in pods), room) - together
        return max(0, math.floor(min(by_pod, by_class)))

    return Amount(of(CPU), of(MEMORY))


def peak(resource: int, *histories: History) -> int:
    usual = sum(_percentile(history.histograms[resource], resource) for history in histories)
    return int(usual * SAFETY_FACTOR)


def _with(history: History | None, load: Load, now: float) -> History:
    history = history or History(now, ((), ()))
    age = max(0, now - history.updated_at)

    def updated(resource: int) -> Histogram:
        decay = 0.5 ** (age / HALF_LIFE_SECONDS[resource])
        weights = {bucket: weight * decay for bucket, weight in history.histograms[resource]}
        bucket = _bucket(load[resource], resource)
        weights[bucket] = weights.get(bucket, 0) + 1
        return tuple(sorted(pair for pair in weights.items() if pair[1] >= NEGLIGIBLE_WEIGHT))

    return History(now, (updated(CPU), updated(MEMORY)))


def _bucket(value: float, resource: int) -> int:
    return int(math.log(value * (BUCKET_GROWTH - 1) / FIRST_BUCKET[resource] + 1, BUCKET_GROWTH))


def _percentile(histogram: Histogram, resource: int) -> float:
    """The upper edge of the bucket that it falls in."""
    totals = list(itertools.accumulate(weight for _, weight in histogram))
    bucket, _ = histogram[bisect.bisect_left(totals, PERCENTILE[resource] * totals[-1])]
    return FIRST_BUCKET[resource] * (BUCKET_GROWTH ** (bucket + 1) - 1) / (BUCKET_GROWTH - 1)

"""The leader's view of the cluster: six caches, and indexes that make one node's share cheap."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agent.cluster.kinds import NODES, PODS
from agent.cluster.runtime.cache import Cache
from agent.cluster.runtime.session import Cluster
from agent.controllers.volumes import records
from agent.controllers.volumes.records import Capacity, Claim, Node, Pod, StorageClass, Volume
from agent.devices.volumes import DRIVER

R = TypeVar("R")


class Index(Generic[R]):
    """The records of a cache under other keys than their own."""

    def __init__(self, name_of: Callable[[R], str], keys_of: Callable[[R], Iterable[str]]) -> None:
        self._name_of, self._keys_of = name_of, keys_of
        self._records: dict[str, dict[str, R]] = {}

    def __getitem__(self, key: str) -> list[R]:
        return list(self._records.get(key, {}).values())

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def update(self, old: R | None, new: R | None) -> None:
        if old:
            for key in filter(self._records.__contains__, self._keys_of(old)):
                self._records[key].pop(self._name_of(old), None)
                if not self._records[key]:
                    del self._records[key]
        if new:
            for key in filter(None, self._keys_of(new)):
                self._records.setdefault(key, {})[self._name_of(new)] = new


@dataclass
class Inputs:
    nodes: Cache[Node]
    claims: Cache[Claim]
    volumes: Cache[Volume]
    classes: Cache[StorageClass]
    capacities: Cache[Capacity]
    pods: Cache[Pod]
    """Those that have no node yet."""

    def __post_init__(self) -> None:
        self.claims_on = Index[Claim](_key, lambda claim: [claim.node])
        self.volumes_on = Index[Volume](_key, lambda volume: [volume.node])
        self.capacities_on = Index[Capacity](_key, lambda capacity: [capacity.node])
        self.pods_of = Index[Pod](lambda pod: pod.key, lambda pod: pod.claims)

    @property
    def caches(self) -> list[Cache[Any]]:
        return [self.nodes, self.claims, self.volumes, self.classes, self.capacities, self.pods]

    @contextlib.contextmanager
    def indexed(self) -> Iterator[None]:
        with (
            self.claims.subscribe(self.claims_on.update),
            self.volumes.subscribe(self.volumes_on.update),
            self.capacities.subscribe(self.capacities_on.update),
            self.pods.subscribe(self.pods_of.update),
        ):
            yield

    async def synced(self) -> None:
        """A stale cache orders nothing."""
        while behind := [cache for cache in self.caches if not cache.synced]:
            await behind[0].wait()

    def our_classes(self) -> list[StorageClass]:
        return [each for each in self.classes.records.values() if each.provisioner == DRIVER]

    def class_of(self, claim: Claim) -> StorageClass | None:
        """The claim's class, if that is ours."""
        found = self.classes.records.get(claim.spec.storage_class_name)
        return found if found and found.provisioner == DRIVER else None

    def claim_of(self, volume: Volume) -> Claim | None:
        claim = self.claims.records.get(volume.claim.key)
        return claim if claim and claim.metadata.uid == volume.claim.uid else None


@contextlib.asynccontextmanager
async def watching(cluster: Cluster) -> AsyncIterator[Inputs]:
    ours = f"{records.DRIVER_LABEL}={DRIVER}"
    watch = cluster.informer
    async with (
        watch(NODES, Node) as nodes,
        watch(records.CLAIMS, Claim) as claims,
        watch(records.VOLUMES, records.VolumeObject, transform=records.read_volume) as volumes,
        watch(records.CLASSES, StorageClass) as classes,
        watch(records.CAPACITIES, Capacity, namespace=records.NAMESPACE, labels=ours) as capacities,
        watch(PODS, records.PodObject, fields="spec.nodeName=", transform=records.read_pod) as pods,
    ):
        inputs = Inputs(nodes, claims, volumes, classes, capacities, pods)
        with inputs.indexed():
            yield inputs


def _key(record: Claim | Volume | Capacity) -> str:
    return record.metadata.key

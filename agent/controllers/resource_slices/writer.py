"""Brings one pool's ResourceSlices in line with the devices that it should have."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import msgspec

from agent.cluster.client import Client
from agent.cluster.errors import NotFoundError
from agent.cluster.kinds import NODES, RESOURCE_SLICES, Json
from agent.cluster.records import Meta, ObjectMeta, Record
from agent.controllers.resource_slices import plan


class Pool(Record, frozen=True):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 0


class SliceSpec(Record, frozen=True):
    pool: Pool = Pool()
    devices: tuple[Json, ...] = ()


class Slice(Record, frozen=True):
    metadata: ObjectMeta
    spec: SliceSpec = SliceSpec()


class SliceWriter:
    def __init__(self, client: Client, driver: str) -> None:
        self.slices: dict[str, Slice] = {}
        """By name: as the informer last showed them, with our own writes since."""
        self.sharing = True
        """False once the server has dropped the fields that make a device shareable."""
        self._client, self._driver = client, driver

    def observe(self, old: Slice | None, new: Slice | None) -> None:
        """The informer's handler."""
        if new:
            self.slices[new.metadata.name] = new
        elif old:
            self.slices.pop(old.metadata.name, None)

    def names(self) -> set[str]:
        return {device["name"] for each in self.slices.values() for device in each.spec.devices}

    def agrees(self, node: Meta, wanted: Sequence[Sequence[Json]]) -> bool:
        by_name, slices = self._by_name(node, wanted), self.slices
        pool = Pool(node.name, self._generation(), len(wanted))
        return by_name.keys() == slices.keys() and all(
            slices[name].spec.pool == pool
            and [owner.uid for owner in slices[name].metadata.owner_references] == [node.uid]
            and plan.same_devices(devices, slices[name].spec.devices)
            for name, devices in by_name.items()
        )

    async def write(self, node: Meta, wanted: Sequence[Sequence[Json]]) -> None:
        """Write every slice under a new generation, as the scheduler heeds only the highest."""
        by_name = self._by_name(node, wanted)
        pool = Pool(node.name, self._generation() + 1, len(wanted))
        surplus = [each.metadata for name, each in self.slices.items() if name not in by_name]
        outcomes = await asyncio.gather(
            *(self._put(node, pool, name, devices) for name, devices in by_name.items()),
            *map(self._delete, surplus),
            return_exceptions=True,
        )
        for error in filter(None, outcomes):
            raise error

    def _by_name(
        self, node: Meta, wanted: Sequence[Sequence[Json]]
    ) -> Mapping[str, Sequence[Json]]:
        return {plan.slice_name(node.name, self._driver, n): each for n, each in enumerate(wanted)}

    def _generation(self) -> int:
        return max((each.spec.pool.generation for each in self.slices.values()), default=0)

    async def _put(self, node: Meta, pool: Pool, name: str, devices: Sequence[Json]) -> None:
        owner = {"apiVersion": NODES.api_version, "kind": NODES.name, "controller": True}
        metadata = {"name": name, "ownerReferences": [owner | {"name": node.name, "uid": node.uid}]}
        body: Json = {
            "apiVersion": RESOURCE_SLICES.api_version,
            "kind": RESOURCE_SLICES.name,
            "metadata": metadata,
            "spec": {
                "driver": self._driver,
                "nodeName": node.name,
                "pool": msgspec.to_builtins(pool),
                "devices": devices,
            },
        }
        if old := self.slices.get(name):
            metadata["resourceVersion"] = old.metadata.resource_version
            stored = await self._client.update(RESOURCE_SLICES, body)
        else:
            stored = await self._client.create(RESOURCE_SLICES, body)
        self.slices[name] = msgspec.convert(stored, Slice)
        if any(map(plan.is_shareable, devices)):
            self.sharing = any(map(plan.is_shareable, self.slices[name].spec.devices))

    async def _delete(self, about: Meta) -> None:
        with contextlib.suppress(NotFoundError):
            await self._client.delete(RESOURCE_SLICES, about.name, uid=about.uid)
        self.slices.pop(about.name, None)

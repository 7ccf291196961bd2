"""Prepare and Unprepare. Both are safe to repeat, and what they answer is on the disk."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from agent.aio.topic import Topic, Wakeup, subscribe
from agent.cluster.errors import ApiError, ForbiddenError, NotFoundError, UnavailableError
from agent.cluster.kinds import PODS, RESOURCE_CLAIMS
from agent.cluster.records import Pod
from agent.cluster.runtime.informer import Informer
from agent.cluster.runtime.session import Cluster
from agent.controllers.claims import rules
from agent.controllers.claims.book import ClaimBook
from agent.controllers.claims.model import Allocated, Group, Prepared, Result, User, allocations_of
from agent.controllers.claims.objects import claim_names, read_claim, users_in
from agent.devices.claims import ClaimError, ClaimRef, ClaimServer, DeviceClaims, ObstacleError
from agent.devices.lists import owns
from agent.devices.registry import PluginRegistry
from agent.devices.topics import Bus
from agent.host.boot import read_boot_id

# Kubelet waits 45 s for an answer, which these two and a slow disk must fit into.
READ_SECONDS = 8
PATIENCE_SECONDS = 30


class Request(msgspec.Struct, frozen=True):
    """All that the API server has to say about one Prepare."""

    claim: Allocated
    users: tuple[User, ...]


class Preparer:
    def __init__(
        self, book: ClaimBook, registry: PluginRegistry, cluster: Cluster, bus: Bus
    ) -> None:
        self.boot_id = read_boot_id()
        self.pods: Informer[Pod] | None = None
        self.unknown_names: Topic[tuple[str, ...]] = Topic(())
        """The devices that pods on this node have from another driver of our name."""
        self._book, self._registry, self._cluster, self._bus = book, registry, cluster, bus
        self._driver = book.driver
        self._deciding = asyncio.Lock()

    def device_claims(self) -> DeviceClaims | None:
        """None while the plugin is starting, or is down."""
        name = self._driver.plugin
        plugin = self._registry[name] if name in self._bus.inventories.value else None
        return plugin.claims() if isinstance(plugin, ClaimServer) else None

    def changes(self, *more: Topic[Any]) -> Wakeup:
        """Wakes up whenever an obstacle may have gone."""
        bus = self._bus
        holders = bus.claims, bus.allocations, bus.allocations_known
        return subscribe(*holders, bus.inventories, self.unknown_names, *more)

    async def read(self, ref: ClaimRef) -> Request:
        try:
            async with asyncio.timeout(READ_SECONDS):
                return await self._read(ref)
        except (UnavailableError, TimeoutError) as error:
            if earlier := self._book.prepared.get(ref.uid):
                return Request(Allocated(ref=ref, results=(*earlier.results,)), earlier.users)
            cause = str(error) or f"no answer within {READ_SECONDS} s"
            raise UnavailableError(f"cannot read claim {ref}: {cause}") from error

    async def prepare(self, request: Request) -> Prepared:
        changed, deadline = self.changes(), time.monotonic() + PATIENCE_SECONDS
        while True:
            await changed.wait(deadline - time.monotonic())
            try:
                async with self._deciding:
                    claim = await self.work_out(request)
                    await self._book.put(claim)
                    return claim
            except ObstacleError:
                if time.monotonic() >= deadline:
                    raise

    async def work_out(self, request: Request) -> Prepared:
        """Say what preparing the claim now would record, or raise `ClaimError`."""
        claim, name = request.claim, self._driver.plugin
        hardware, inventory = self.device_claims(), self._bus.inventories.value.get(name)
        if not (hardware and inventory and self._book.loaded.is_set()):
            raise ObstacleError(f"the {name} plugin is not up yet; see `device-agent status`")
        earlier = self._book.prepared.get(claim.ref.uid)
        if earlier and sorted(earlier.results, key=repr) != sorted(claim.results, key=repr):
            earlier = None  # the claim has been allocated anew
        others = [each for uid, each in self._book.prepared.items() if uid != claim.ref.uid]
        if earlier:
            groups = [await self._prepare_again(hardware, group) for group in earlier.groups]
            if [group.ids for group in groups] != [group.ids for group in earlier.groups]:
                self._check_holders(claim.ref, groups)  # a reboot has renumbered its devices
        else:
            for parameters in claim.parameters:
                hardware.check_parameters(parameters)
            parts = rules.group_results(claim.results, request.users)
            bare = [Group(results, self._ids(hardware, results)) for results in parts]
            self._check_holders(claim.ref, bare)
            rules.check_room(claim.results, others, inventory)
            groups = [await self._prepare_anew(hardware, group) for group in bare]
        prepared = Prepared(
            ref=claim.ref, groups=tuple(groups), users=request.users, boot_id=self.boot_id
        )
        rules.check_containers(prepared, others)
        return prepared

    async def _read(self, ref: ClaimRef) -> Request:
        client, node = self._cluster.client, await self._cluster.node_name()
        try:
            found = await client.get(RESOURCE_CLAIMS, ref.name, namespace=ref.namespace)
        except (ForbiddenError, NotFoundError) as error:
            # The server may learn a moment after kubelet that a pod of this node uses it.
            raise ApiError(f"claim {ref} is gone, or is for no pod of this node: {error}") from None
        claim = read_claim(found, self._driver.name)
        if claim.ref.uid != ref.uid:
            raise ClaimError(
                f"claim {ref} has the UID {claim.ref.uid}, and not {ref.uid}; it was made anew, "
                "so delete the pod that had the old one"
            )
        if not claim.results:
            raise ClaimError(f"claim {ref} has no device of {self._driver.name}; delete its pod")
        for result in claim.results:
            if result.pool != node:
                raise ClaimError(
                    f"{result.grant.device} of claim {ref} is on node {result.pool}, and this is "
                    f"{node}; delete the pod, and leave the choice of a node to the scheduler"
                )
        users: list[User] = []
        for name, uid in claim.pods:
            if (pod := await self._pod(ref, name, uid)) and pod.metadata.uid == uid:
                users += users_in(pod, ref.name)
        return Request(claim, tuple(sorted(users)))

    async def _pod(self, ref: ClaimRef, name: str, uid: str) -> Pod | None:
        known = self.pods.records.get(f"{ref.namespace}/{name}") if self.pods else None
        if known and known.metadata.uid == uid and ref.name in claim_names(known):
            return known
        with contextlib.suppress(ForbiddenError, NotFoundError):  # it is not bound here yet
            found = await self._cluster.client.get(PODS, name, namespace=ref.namespace)
            return msgspec.convert(found, Pod)
        return None

    def _ids(self, hardware: DeviceClaims, results: Sequence[Result]) -> tuple[str, ...]:
        ids = []
        for result in results:
            if (device_id := hardware.id_of(result.grant.device)) is None:
                raise ClaimError(
                    f"{result.grant.device} is no device of this node, but a placeholder or a name "
                    "of another driver; delete the pod, and select devices through a DeviceClass"
                )
            ids.append(device_id)
        return tuple(ids)

    def _check_holders(self, ref: ClaimRef, groups: Sequence[Group]) -> None:
        bus, name = self._bus, self._driver.plugin
        if not bus.allocations_known.value:
            raise ObstacleError(
                "kubelet has not told yet who holds what; see `device-agent status`"
            )
        if names := self.unknown_names.value:
            raise ObstacleError(f"another driver has given out {names[0]}; let its pod end first")
        plugin = self._registry[name]
        holders = [a for a in bus.allocations.value if plugin.serves(a.resource) or owns(plugin, a)]
        claimed = allocations_of(self._driver.name, ref, groups, ())
        rules.check_other_front_end(plugin, bus.inventories.value[name], claimed, holders)

    async def _prepare_anew(self, hardware: DeviceClaims, group: Group) -> Group:
        if not self._registry.is_enabled(self._driver.plugin):
            raise ObstacleError(f"plugins.{self._driver.plugin} is switched off; switch it on")
        grants = [result.grant for result in group.results]
        return Group(group.results, group.ids, await hardware.prepare(grants, None))

    async def _prepare_again(self, hardware: DeviceClaims, group: Group) -> Group:
        name = self._driver.plugin
        if not self._registry.is_enabled(name) or name in self._bus.cordons.value.names:
            return group  # nobody looks at the hardware, and its holders keep it
        preparation = await hardware.prepare([r.grant for r in group.results], group.preparation)
        return Group(group.results, self._ids(hardware, group.results), preparation)

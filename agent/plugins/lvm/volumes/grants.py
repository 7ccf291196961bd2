"""Grants space, to one request at a time, from the same account as the pools' units."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import structlog
from msgspec.structs import replace

from agent.devices.volumes import Granted, NewVolume, Publication, RefusedError, VolumeError
from agent.plugins.lvm import capacity
from agent.plugins.lvm.account import Account
from agent.plugins.lvm.groups import Scan, Volume, VolumeGroup
from agent.plugins.lvm.settings import Pool
from agent.plugins.lvm.volumes import commands, rules
from agent.plugins.lvm.volumes.operations import Operations
from agent.plugins.lvm.volumes.rules import BLANK, CLAIM, OURS, SCRATCH, Handle
from agent.quantity import approximate_bytes

log = structlog.get_logger()

T = TypeVar("T")
Create = Callable[[str, Volume], None]


class Grants:
    def __init__(self, account: Account, operations: Operations, create: Create) -> None:
        self._account, self._operations, self._create_volume = account, operations, create
        self._scanner = account.scanner

    async def in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Whoever needs a volume's own turn as well takes that first."""
        return await self._operations.alone("/grants", work)

    async def make(self, wanted: Sequence[NewVolume]) -> list[Granted]:
        return await self.in_turn(lambda: self._make(wanted))

    async def make_scratch(self, wanted: Publication, smallest: int) -> Handle:
        return await self.in_turn(lambda: self._make_scratch(wanted, smallest))

    async def grow(self, handle: Handle, size: int) -> Granted:
        return await self.in_turn(lambda: self._grow(handle, size))

    async def _make(self, wanted: Sequence[NewVolume]) -> list[Granted]:
        scan = await self._scanner.recent()
        granted, missing = [], []
        needed: Counter[Pool] = Counter()
        for each in wanted:
            rules.check_claim(each.name, each.claim)
            pool = rules.pool_named(self._account.pools, each.pool)
            group = _usable(pool, scan)
            handle = Handle(group.name, each.name)
            if rules.find(scan, handle):
                volume = rules.find_live(scan, handle)
            else:
                size = rules.round_up(max(1, each.size), group.extent)
                volume = _blank(pool, each.name, size, CLAIM + each.claim)
                missing.append((group.name, volume))
                needed[pool] += size
            granted.append(Granted(str(handle), volume.size))
        for pool, size in needed.items():
            self._check_room(pool, scan, size)
        for name, volume in missing:
            await self._create(name, volume)
        # Kubelet may have admitted a pod before it heard of these volumes. That pod comes first.
        scan = await self._scanner.recent()
        if any(self._account.spare(pool, scan) < 0 for pool in needed):
            raise RefusedError("a pod has taken the space meanwhile")
        return granted

    async def _make_scratch(self, wanted: Publication, smallest: int) -> Handle:
        pool = rules.scratch_pool(self._account.pools, wanted.attributes)
        scan = await self._scanner.recent()
        group = _usable(pool, scan)
        requested = self._account.requests(pool).get(wanted.pod_uid, 0)
        size = rules.scratch_size(pool, group, wanted, requested, smallest)
        volume = _blank(pool, wanted.volume_id, size, SCRATCH)
        await self._create(group.name, replace(volume, owners=(wanted.pod_uid,)))
        return Handle(group.name, volume.name)

    async def _grow(self, handle: Handle, size: int) -> Granted:
        scan = await self._scanner.fresh()
        volume = rules.find_live(scan, handle)
        size = rules.round_up(size, rules.whole_group(scan, handle.group).extent)
        if size <= volume.size:
            await self._operations.step(commands.refresh, handle)
            return Granted(str(handle), volume.size)
        pool = self._account.pool_of(handle.group)
        if not pool or not pool.volumes or (pool.thin_pool or "") != volume.thin_pool:
            raise RefusedError(
                f"{handle} lies in no pool that makes volumes; correct plugins.lvm.pools"
            )
        self._check_room(pool, scan, size - volume.size)
        async with self._scanner.expecting(handle.group, replace(volume, size=size)):
            await self._operations.step(commands.extend, handle, size)
        log.info("volume grown", volume=str(handle), size=size)
        return Granted(str(handle), size)

    async def _create(self, group: str, volume: Volume) -> None:
        try:
            async with self._scanner.expecting(group, volume):
                await self._operations.step(self._create_volume, group, volume)
        except VolumeError as error:
            raise VolumeError(f"cannot make {group}/{volume.name}: {error}") from None
        log.info("volume made", volume=f"{group}/{volume.name}", size=volume.size)

    def _check_room(self, pool: Pool, scan: Scan, size: int) -> None:
        _usable(pool, scan)
        if not self._account.is_known:
            raise VolumeError(
                "it is not known yet which units pods hold; see `device-agent status`"
            )
        if self._account.is_cordoned(pool):
            raise RefusedError(f"pool {pool.pool_name!r} is cordoned; run `device-agent uncordon`")
        if size > (free := self._account.free_for_claims(pool, scan)):
            raise RefusedError(
                f"pool {pool.pool_name!r} has {approximate_bytes(free)} free for claims, and "
                f"{approximate_bytes(size)} is needed; ask for less, or add space to the pool"
            )


def _usable(pool: Pool, scan: Scan) -> VolumeGroup:
    group = capacity.space_of(pool, scan)
    if isinstance(group, str):
        raise RefusedError(group)
    if group.fault:
        raise RefusedError(capacity.explain_fault(group))
    return group


def _blank(pool: Pool, name: str, size: int, *tags: str) -> Volume:
    return Volume(name=name, size=size, tags=(OURS, BLANK, *tags), thin_pool=pool.thin_pool or "")

"""The node's volumes as one component: a `Provisioner`, with a `Publisher` beside it."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.metrics_core import Metric

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Topic, subscribe
from agent.devices.topics import Bus
from agent.devices.volumes import Granted, NewVolume, VolumeState
from agent.manager.report import Report
from agent.plugins.lvm.plugin import LvmPlugin
from agent.plugins.lvm.volumes import commands, rules
from agent.plugins.lvm.volumes.grants import Create, Grants
from agent.plugins.lvm.volumes.operations import Operations
from agent.plugins.lvm.volumes.publishing import LvmPublisher
from agent.plugins.lvm.volumes.removal import Remover
from agent.plugins.lvm.volumes.rules import Handle
from agent.plugins.lvm.volumes.survey import Survey, survey
from agent.quantity import approximate_bytes
from agent.telemetry.metrics import Metrics, gauge_family

SURVEY_SECONDS = 15.0  # nothing tells of a file system that fills up
SURVEY_REST_SECONDS = 0.5  # so that a burst of changes costs one survey


class VolumeStore:
    def __init__(
        self,
        plugin: LvmPlugin,
        bus: Bus,
        metrics: Metrics,
        create: Create = commands.create,
        survey: Survey = survey,
    ) -> None:
        """The demo has simulated disks, and gives its own `create` and `survey`."""
        account = plugin.account
        self.free: Topic[Mapping[str, int] | None] = Topic(None)
        self.volumes: Topic[tuple[VolumeState, ...]] = Topic(())
        self._account, self._bus, self._metrics = account, bus, metrics
        self._knowledge = account.scanner.knowledge
        self._survey_due = subscribe(self._knowledge)
        self._survey, self._surveyor = survey, SerialExecutor("survey")
        self._operations = operations = Operations()
        self._grants = Grants(account, operations, create)
        self._remover = Remover(account, operations)
        self.publisher = LvmPublisher(
            account.scanner, operations, self._grants, self._remover, self._survey_due.set
        )

    async def run(self) -> None:
        with self._metrics.collecting(self._collect):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._operations.run())
                tasks.create_task(self._remover.run())
                tasks.create_task(self._keep_counting())
                tasks.create_task(self._keep_surveying())

    async def make(self, wanted: Sequence[NewVolume]) -> list[Granted]:
        return await self._grants.make(wanted)

    async def discard(self, unwanted: NewVolume) -> None:
        discard = partial(self._remover.discard, unwanted)
        await self._operations.alone(unwanted.name, lambda: self._grants.in_turn(discard))

    async def grow(self, handle: str, size: int) -> Granted:
        parsed = Handle.parse(handle)
        return await self._operations.alone(parsed.name, lambda: self._grants.grow(parsed, size))

    async def remove(self, handle: str) -> None:
        await self._remover.remove(Handle.parse(handle))

    def report(self) -> Report:
        free = [f"{approximate_bytes(n)} in {pool}" for pool, n in (self.free.value or {}).items()]
        return Report(
            summary=f"free for claims: {', '.join(free) or 'not known yet'}",
            warnings=tuple(self._remover.obstacles()),
        )

    def _collect(self) -> Iterator[Metric]:
        yield gauge_family(
            "volume_removals_blocked",
            "Volumes whose removal has begun, and whose last attempt failed.",
            [],
            [([], len(self._remover.obstacles()))],
        )

    async def _keep_counting(self) -> None:
        account = self._account
        pools = [pool for pool in account.pools if pool.volumes]
        bus = self._bus
        changed = subscribe(
            self._knowledge, bus.allocations, bus.allocations_known, bus.cordons, bus.cordons_known
        )
        while await changed.wait():
            scan = self._knowledge.value.scan
            if account.is_known and (scan or self._knowledge.value.expired):
                self.free.publish(
                    {p.pool_name: account.free_for_claims(p, scan) if scan else 0 for p in pools}
                )

    async def _keep_surveying(self) -> None:
        names = {pool.volume_group: pool.pool_name for pool in self._account.pools}
        while True:
            if scan := self._knowledge.value.scan:
                with contextlib.suppress(TimeoutError):  # a disk hangs; the last figures stay
                    look = partial(self._survey, rules.within(scan, self._account.pools), names)
                    self.volumes.publish(await self._surveyor.call(look, deadline=SURVEY_SECONDS))
            await self._survey_due.wait(SURVEY_SECONDS)
            await asyncio.sleep(SURVEY_REST_SECONDS)

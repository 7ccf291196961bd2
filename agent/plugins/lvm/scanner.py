"""Keeps the latest scan of LVM: after each sign of a change, and now and then without one.

A volume that we are about to make or grow is charged before lvm runs, and until a scan that began
afterwards has ended. So no unit is on offer for space that has been granted.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

import structlog
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from agent.aio.backoff import Backoff
from agent.aio.topic import Topic, Wakeup
from agent.errors import describe
from agent.notice import Notice
from agent.plugins.lvm.groups import LvmError, Scan, Volume, VolumeGroup
from agent.plugins.lvm.tool import Lvm
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

POLL_SECONDS = 60.0  # a scan costs 10 to 50 ms of CPU, and few changes give no sign
THIN_POLL_SECONDS = 10.0  # a thin pool that fills up gives none
SETTLE_SECONDS = 0.1  # one command gives several signs
REST_SECONDS = 0.5  # between scans, so that a storm of signs cannot keep lvm running
RETRY_SECONDS = (1.0, 10.0)  # after the first failure, and at most
KEEP_SECONDS = 60.0  # rides out a path failover; after that, space may be long gone


class Knowledge(Struct, frozen=True):
    scan: Scan | None = None
    """The last good scan, unless it is too old to trust."""
    failure: str = ""
    """Why the latest scan failed."""
    expired: bool = False
    """Scans have been failing for longer than anything old is kept."""


class Scanner:
    def __init__(self, lvm: Lvm, metrics: Metrics, *, thin_pools: bool = False) -> None:
        self.knowledge = Topic(Knowledge())
        self._lvm = lvm
        self._metrics = metrics
        self._thin_pools = thin_pools
        self._changed = Wakeup()
        self._scanning = asyncio.Lock()
        self._latest: tuple[float, Scan] = (-math.inf, Scan())  # with the time at which it began
        self._expected: dict[tuple[str, Volume], float] = {}  # with the time at which lvm ended
        self._good_until = 0.0
        self._failure = Notice("cannot read lvm", field="error")
        self._warnings = Notice("lvm warns", field="warning")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            tasks.create_task(self._keep_scanning())

    def prompt(self) -> None:
        """Have a scan made soon."""
        self._changed.set()

    async def fresh(self) -> Scan:
        """Return what lvm says in a scan that began after this call, or raise `LvmError`."""
        asked = time.monotonic()
        async with self._scanning:
            if self._latest[0] <= asked:
                await self._scan()
            return self._latest[1]

    async def recent(self) -> Scan:
        """Return the scan of `knowledge`, unless the latest one has failed."""
        known = self.knowledge.value
        if known.failure or not known.scan:
            return self._with_expected(await self.fresh())
        return known.scan

    @contextlib.asynccontextmanager
    async def expecting(self, group: str, volume: Volume) -> AsyncIterator[None]:
        """Charge a volume, new or at a new size, while the body runs lvm."""
        self._expected[group, volume] = math.inf
        if scan := self.knowledge.value.scan:
            self.knowledge.publish(replace(self.knowledge.value, scan=self._with_expected(scan)))
        try:
            try:
                yield
            finally:
                self._expected[group, volume] = time.monotonic()
                self.prompt()
        except Exception:
            with contextlib.suppress(LvmError):  # which `recent` will then know
                await self.fresh()
            raise

    async def _watch(self) -> None:
        failure = Notice("cannot watch the disks; only polling lvm", field="error")
        while True:
            try:
                await self._lvm.watch(self.prompt)
            except* OSError as errors:
                failure.set(describe(errors))
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_scanning(self) -> None:
        self._failures()  # shown from the start, as 0
        retry = Backoff(*RETRY_SECONDS)
        while True:
            try:
                await self.fresh()
            except LvmError:
                pause = retry.next()
            else:
                retry.reset()
                pause = THIN_POLL_SECONDS if self._thin_pools else POLL_SECONDS
            await asyncio.sleep(REST_SECONDS)
            if await self._changed.wait(pause):
                await asyncio.sleep(SETTLE_SECONDS)
                await self._changed.wait(0)  # the scan to come covers the signs that came meanwhile

    async def _scan(self) -> None:
        began = time.monotonic()
        try:
            with self._metrics.timing_scan("lvm"):
                scan = await self._lvm.scan()
        except LvmError as error:
            self._failures().inc()
            self._failed(str(error), began)
            raise
        self._latest = began, scan
        self._expected = {key: ended for key, ended in self._expected.items() if ended >= began}
        self._found(self._with_expected(scan))

    def _failures(self) -> Counter:
        return self._metrics.counter(
            "lvm_scan_failures_total", "Runs of lvm that failed or overran their deadline."
        )

    def _with_expected(self, scan: Scan) -> Scan:
        for name, volume in self._expected:
            groups = (_charged(each, volume) if each.name == name else each for each in scan.groups)
            scan = replace(scan, groups=tuple(groups))
        return scan

    def _found(self, scan: Scan) -> None:
        if self._failure.text:
            log.info("lvm answers again")
        self._failure.clear()
        self._warnings.set(*scan.warnings)
        self.knowledge.publish(Knowledge(scan))

    def _failed(self, failure: str, began: float) -> None:
        before = self.knowledge.value
        if not before.failure:
            self._good_until = began + KEEP_SECONDS
        self._failure.set(failure, level="error")
        if time.monotonic() < self._good_until:
            self.knowledge.publish(replace(before, failure=failure))
        else:
            self._warnings.clear()
            self.knowledge.publish(Knowledge(None, failure, expired=True))


def _charged(group: VolumeGroup, volume: Volume) -> VolumeGroup:
    volumes = group.thin_volumes if volume.thin_pool else group.volumes
    present = next((each for each in volumes if each.name == volume.name), None)
    if present and present.size >= volume.size:
        return group
    volumes = (*(each for each in volumes if each is not present), volume)
    if volume.thin_pool:
        return replace(group, thin_volumes=volumes)
    more = volume.size - (present.size if present else 0)
    return replace(group, volumes=volumes, free=group.free - more)

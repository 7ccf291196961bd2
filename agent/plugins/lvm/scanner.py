"""Keeps the latest scan of LVM: after each sign of a change, and now and then without one."""

import asyncio
import time

import structlog
from msgspec import Struct
from msgspec.structs import replace

from agent.aio.backoff import Backoff
from agent.aio.topic import Topic, Wakeup
from agent.errors import describe
from agent.notice import Notice
from agent.plugins.lvm.groups import LvmError, Scan
from agent.plugins.lvm.tool import Lvm
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

POLL_SECONDS = 60.0  # a scan costs 10 to 50 ms of CPU, and few changes give no sign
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
    def __init__(self, lvm: Lvm, metrics: Metrics) -> None:
        self.knowledge = Topic(Knowledge())
        self._lvm = lvm
        self._metrics = metrics
        self._good_until = 0.0
        self._failure = Notice("cannot read lvm", field="error")
        self._warnings = Notice("lvm warns", field="warning")

    async def run(self) -> None:
        changed = Wakeup()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(changed))
            tasks.create_task(self._keep_scanning(changed))

    async def _watch(self, changed: Wakeup) -> None:
        failure = Notice("cannot watch the disks; only polling lvm", field="error")
        while True:
            try:
                await self._lvm.watch(changed.set)
            except* OSError as errors:
                failure.set(describe(errors))
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_scanning(self, changed: Wakeup) -> None:
        failures = self._metrics.counter(
            "lvm_scan_failures_total", "Runs of lvm that failed or overran their deadline."
        )
        retry = Backoff(*RETRY_SECONDS)
        while True:
            began = time.monotonic()
            try:
                with self._metrics.timing_scan("lvm"):
                    self._found(await self._lvm.scan())
            except LvmError as error:
                failures.inc()
                self._failed(str(error), began)
                pause = retry.next()
            else:
                retry.reset()
                pause = POLL_SECONDS
            await asyncio.sleep(REST_SECONDS)
            if await changed.wait(pause):
                await asyncio.sleep(SETTLE_SECONDS)
                await changed.wait(0)  # the scan to come covers the signs that came meanwhile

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

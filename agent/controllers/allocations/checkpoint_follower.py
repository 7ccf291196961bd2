"""Reads kubelet's checkpoint whenever it changes. A file that cannot be read frees nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from agent.aio.topic import Wakeup
from agent.controllers.allocations.ended_pods import EndedPods
from agent.controllers.allocations.tracker import Tracker
from agent.devices.topics import Bus
from agent.host.watch import watch_directory
from agent.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointError
from agent.telemetry.metrics import Metrics

# A running kubelet writes a deleted file anew as soon as it gets a list.
MISSING_FILE_SECONDS = 3
# Each retry asks for a resend, and a format that we do not know will stay unreadable.
UNREADABLE_FILE_SECONDS = 60


class CheckpointFollower:
    """`fallback` fills the ledger in another way, for as long as no read has succeeded."""

    def __init__(
        self,
        device_plugin_dir: Path,
        tracker: Tracker,
        ended: EndedPods,
        bus: Bus,
        metrics: Metrics,
        fallback: Callable[[], Awaitable[object]],
    ) -> None:
        self.loaded = asyncio.Event()
        self._tracker, self._ended, self._bus, self._fallback = tracker, ended, bus, fallback
        self._checkpoint = Checkpoint(device_plugin_dir)
        self._read_errors = metrics.counter(
            "checkpoint_errors_total", "Reads of kubelet's checkpoint that gave nothing usable."
        )

    async def run(self) -> None:
        changed = Wakeup()

        def on_change(name: str | None) -> None:
            if name in (None, FILE_NAME):
                changed.set()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch_directory(self._checkpoint.path.parent, on_change))
            retry = None
            while True:
                woken = await changed.wait(retry)
                try:
                    retry = await self._read(is_retry=not woken)
                finally:
                    self.loaded.set()

    async def _read(self, *, is_retry: bool) -> float | None:
        """Return the seconds after which to look again, if the file told us nothing."""
        tracker, problem = self._tracker, self._tracker.checkpoint_problem
        try:
            entries = await self._checkpoint.read()
        except CheckpointError as error:
            self._read_errors.inc()
            # Not each time: if kubelet's own format is what we cannot read, that would be a loop.
            if is_retry or not problem.text:
                tracker.ask_for_resend()
            problem.set(f"{error}; the last good state is kept until kubelet mends it")
            if not tracker.checkpoint_was_read:
                await self._fallback()
            return UNREADABLE_FILE_SECONDS
        problem.clear()
        if entries is None and self._bus.allocations.value and not is_retry:
            tracker.ask_for_resend()
            return MISSING_FILE_SECONDS
        tracker.checkpoint_was_read = True
        tracker.ledger.read_checkpoint(entries or (), time.monotonic())
        for uid in self._ended.uids:
            tracker.ledger.pod_deleted(uid)
        tracker.publish()
        return None

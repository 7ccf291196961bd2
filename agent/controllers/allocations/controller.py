"""Publishes who holds which device, from kubelet alone and, once it is there, the API server."""

import asyncio
import time
from pathlib import Path

import structlog

from agent.controllers.allocations.ledger import KnownPod, Ledger
from agent.core.bus import Wakeup, subscribe
from agent.core.report import Report
from agent.core.topics import Bus, KubeletStart
from agent.core.watch import watch_directory
from agent.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointError
from agent.kubelet.pod_resources import PodListing, PodResources, PodResourcesError
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# A running kubelet writes a deleted file anew as soon as it gets a list.
MISSING_FILE_SECONDS = 3
# PodResources cannot be watched. With the API server's word on pods, it is only a cross-check.
POLL_SECONDS, CROSS_CHECK_SECONDS = 3, 60
# A pod's containers are admitted one by one, and each rewrites the checkpoint.
BURST_SECONDS = 0.1
# A kubelet that starts during an API outage takes its pods back only when that ends.
READMISSION_LIMIT_SECONDS = 600


class Allocations:
    def __init__(
        self, device_plugin_dir: Path, pod_resources_socket: Path, bus: Bus, metrics: Metrics
    ) -> None:
        self.loaded = asyncio.Event()
        """Set once the checkpoint has been read, or has failed to be."""
        self.pods_wanted = Wakeup()
        """Set when `read_pods` may have something new to decide."""
        self.pods_in_sync = False
        self._bus = bus
        self._ledger = Ledger()
        self._checkpoint = Checkpoint(device_plugin_dir)
        self._pod_resources = PodResources(pod_resources_socket)
        self._listing_wanted = subscribe(bus.kubelet)
        self._readmitted: KubeletStart | None = None
        self._problems = {"checkpoint": "", "podResources": ""}
        self._read_errors = metrics.counter(
            "checkpoint_errors_total", "Reads of kubelet's checkpoint that gave nothing usable."
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_checkpoint())
            tasks.create_task(self._follow_pod_resources())

    def report(self) -> Report:
        pods = {holding.pod_uid for holding in self._bus.holdings.value}
        sources = "kubelet and the API server" if self.pods_in_sync else "kubelet alone"
        return Report(
            summary=f"{len(pods)} {'pod holds' if len(pods) == 1 else 'pods hold'} devices, "
            f"going by {sources}",
            warnings=tuple(filter(None, self._problems.values())),
        )

    def read_pods(self, pods: dict[str, KnownPod], listed_at: float | None) -> float | None:
        """As `Ledger.read_pods`."""
        list_after = self._ledger.read_pods(pods, listed_at)
        self._publish()
        return list_after

    def pod_deleted(self, uid: str) -> None:
        self._ledger.pod_deleted(uid)
        self._publish()

    def _publish(self) -> None:
        self._bus.holdings.publish(self._ledger.holdings())

    async def _follow_checkpoint(self) -> None:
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
                    retry = await self._read_checkpoint(missing_is_final=not woken)
                finally:
                    self.loaded.set()

    async def _read_checkpoint(self, *, missing_is_final: bool) -> float | None:
        """Return the seconds after which to look again, if the file left us no wiser."""
        try:
            entries = await self._checkpoint.read()
        except CheckpointError as error:
            self._read_errors.inc()
            self._note("checkpoint", f"{error}; the last good state is kept until kubelet mends it")
            self._doubt_checkpoint()
            return CROSS_CHECK_SECONDS
        self._note("checkpoint", "")
        if entries is None and self._bus.holdings.value and not missing_is_final:
            self._doubt_checkpoint()
            return MISSING_FILE_SECONDS
        before = self._ledger.holdings()
        self._ledger.read_checkpoint(entries or (), time.monotonic())
        self._publish()
        if self._ledger.holdings() != before:
            self._listing_wanted.set()
            self.pods_wanted.set()
        return None

    async def _follow_pod_resources(self) -> None:
        last, last_at = None, 0.0
        while True:
            calm = self.pods_in_sync and self._readmitted == self._bus.kubelet.value
            due = CROSS_CHECK_SECONDS if calm else POLL_SECONDS
            if await self._listing_wanted.wait(POLL_SECONDS):
                await asyncio.sleep(BURST_SECONDS)
            elif time.monotonic() < last_at + due:
                continue
            last_at = time.monotonic()
            listing = await self._read_pod_resources()
            # Listing makes kubelet forget ended pods, but only in memory. Without the API server,
            # a fresh checkpoint is the only evidence of their end.
            unlisted = self._ledger.unlisted()
            news = (unlisted, listing and listing.pods, last_at // CROSS_CHECK_SECONDS)
            if unlisted and not self.pods_in_sync and news != last:
                self._doubt_checkpoint()
            last = news

    async def _read_pod_resources(self) -> PodListing | None:
        kubelet, began, listing = self._bus.kubelet.value, time.monotonic(), None
        try:
            if kubelet and self._bus.holdings.value:
                listing = await self._pod_resources.list()
                self._ledger.read_pod_resources(listing, began)
                self._publish()
                self.pods_wanted.set()
            self._note("podResources", "")
        except PodResourcesError as error:
            if kubelet and began > kubelet.at + POLL_SECONDS:  # it opens after kubelet.sock
                self._note("podResources", str(error))
        self._judge_readmission(kubelet, listing)
        return listing

    def _judge_readmission(self, kubelet: KubeletStart | None, listing: PodListing | None) -> None:
        """Kubelet has its pods back once it lists one of the holders. They all come at once."""
        holders = {holding.pod_uid for holding in self._bus.holdings.value}
        back = not holders or (listing is not None and holders > self._ledger.unlisted())
        if kubelet is None or back or time.monotonic() > kubelet.at + READMISSION_LIMIT_SECONDS:
            self._readmitted = kubelet
        self._bus.readmitting.publish(listing is not None and self._readmitted != kubelet)

    def _doubt_checkpoint(self) -> None:
        self._bus.checkpoint_doubts.publish(self._bus.checkpoint_doubts.value + 1)

    def _note(self, source: str, problem: str) -> None:
        if problem and problem != self._problems[source]:
            log.warning("holdings may be out of date", reason=problem)
        self._problems[source] = problem

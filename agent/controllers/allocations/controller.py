"""Publishes who holds which device, from kubelet alone and, once it is there, the API server."""

import asyncio
import time
from pathlib import Path

import structlog

from agent.aio.topic import Wakeup, subscribe
from agent.controllers.allocations.ledger import KnownPod, Ledger
from agent.devices.topics import Bus, KubeletStart
from agent.host.store import Store, StoreError
from agent.host.watch import watch_directory
from agent.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointError
from agent.kubelet.pod_resources import PodListing, PodResources, PodResourcesError
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# A running kubelet writes a deleted file anew as soon as it gets a list.
MISSING_FILE_SECONDS = 3
# PodResources cannot be watched. With the API server's word on pods, it is only a cross-check.
READMISSION_POLL_SECONDS, POLL_SECONDS, CROSS_CHECK_SECONDS = 1, 3, 60
# How long we press kubelet to drop an ended pod. An old one keeps the pod that it admitted last.
FLUSH_SECONDS = 15
# A pod's containers are admitted one by one, and each rewrites the checkpoint.
BURST_SECONDS = 0.1
# A kubelet that starts during an API outage takes its pods back only when that ends.
READMISSION_LIMIT_SECONDS = 600


class Allocations:
    def __init__(
        self,
        device_plugin_dir: Path,
        pod_resources_socket: Path,
        state_dir: Path,
        bus: Bus,
        metrics: Metrics,
    ) -> None:
        self.loaded = asyncio.Event()
        """Set once the checkpoint has been read, or has failed to be."""
        self.pods_wanted = Wakeup()
        """Set when `read_pods` may have something new to decide."""
        self._bus = bus
        self._ledger = Ledger()
        self._checkpoint = Checkpoint(device_plugin_dir)
        self._checkpoint_was_read = False
        self._store = Store(state_dir / "ended-pods.json", frozenset[str])
        self._stored: frozenset[str] = frozenset()
        self._pod_resources = PodResources(pod_resources_socket)
        self._listing_wanted = subscribe(bus.kubelet)
        self._pods_in_sync = False
        self._changed_at = 0.0
        self._readmitted: KubeletStart | None = None
        self._problems = {"checkpoint": "", "podResources": "", "store": ""}
        self._read_errors = metrics.counter(
            "checkpoint_errors_total", "Reads of kubelet's checkpoint that gave nothing usable."
        )

    async def run(self) -> None:
        self._stored = await self._store.load() or frozenset()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_checkpoint())
            tasks.create_task(self._follow_pod_resources())

    def report(self) -> Report:
        pods = {allocation.pod_uid for allocation in self._bus.allocations.value}
        sources = "kubelet and the API server" if self._pods_in_sync else "kubelet alone"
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

    def set_pods_in_sync(self, in_sync: bool) -> None:
        if in_sync != self._pods_in_sync:
            self._pods_in_sync = in_sync
            self._listing_wanted.set()

    def _publish(self) -> None:
        before = self._bus.allocations.value
        self._bus.allocations.publish(self._ledger.allocations())
        if self._bus.allocations.value is not before:
            self._changed_at = time.monotonic()
            self._listing_wanted.set()
            self.pods_wanted.set()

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
                    retry = await self._read_checkpoint(is_retry=not woken)
                finally:
                    self.loaded.set()

    async def _read_checkpoint(self, *, is_retry: bool) -> float | None:
        """Return the seconds after which to look again, if the file left us no wiser."""
        try:
            entries = await self._checkpoint.read()
        except CheckpointError as error:
            self._read_errors.inc()
            # Not each time: if kubelet's own format is what we cannot read, that would be a loop.
            if is_retry or not self._problems["checkpoint"]:
                self._ask_for_resend()
            self._note("checkpoint", f"{error}; the last good state is kept until kubelet mends it")
            if not self._checkpoint_was_read:
                await self._read_pod_resources()
            return CROSS_CHECK_SECONDS
        self._note("checkpoint", "")
        if entries is None and self._bus.allocations.value and not is_retry:
            self._ask_for_resend()
            return MISSING_FILE_SECONDS
        self._checkpoint_was_read = True
        self._ledger.read_checkpoint(entries or (), time.monotonic())
        for uid in self._stored:
            self._ledger.pod_deleted(uid)
        self._publish()
        return None

    async def _follow_pod_resources(self) -> None:
        last_news: object = None
        while True:
            if await self._listing_wanted.wait(self._seconds_to_next_listing()):
                await asyncio.sleep(BURST_SECONDS)
            kubelet = self._bus.kubelet.value
            listing = await self._read_pod_resources()
            self._judge_readmission(kubelet, listing)
            # Listing makes kubelet forget ended pods, but only in memory. Without the API server
            # a fresh checkpoint is the only evidence of their end.
            doubted = self._ledger.ended() | (
                set() if self._pods_in_sync else self._ledger.unlisted()
            )
            news = (doubted, listing and listing.pods, time.monotonic() // CROSS_CHECK_SECONDS)
            if doubted and news != last_news:
                self._ask_for_resend()
            last_news = news
            await self._remember_ended()

    async def _remember_ended(self) -> None:
        """After a reboot their entries would count again, and a cordoned ID would look free."""
        gone = self._ledger.gone_for_good()
        if gone <= self._stored:
            return
        try:
            await self._store.save(gone)
            self._stored = gone
            self._note("store", "")
        except StoreError as error:
            self._note("store", str(error))

    def _seconds_to_next_listing(self) -> float:
        if self._bus.readmitting.value:
            return READMISSION_POLL_SECONDS
        flushing = self._ledger.ended() and time.monotonic() < self._changed_at + FLUSH_SECONDS
        calm = self._pods_in_sync and not flushing
        return CROSS_CHECK_SECONDS if calm else POLL_SECONDS

    async def _read_pod_resources(self) -> PodListing | None:
        kubelet, began = self._bus.kubelet.value, time.monotonic()
        stands_in = bool(self._problems["checkpoint"]) and not self._checkpoint_was_read
        if kubelet is None or (self._ledger.is_empty() and not stands_in):
            self._note("podResources", "")
            return None
        try:
            listing = await self._pod_resources.list()
        except PodResourcesError as error:
            if began > kubelet.at + POLL_SECONDS:  # it opens after kubelet.sock
                self._note("podResources", str(error))
            return None
        self._note("podResources", "")
        if stands_in and not self._checkpoint_was_read:
            self._ledger.read_checkpoint(listing.as_allocations(), began)
        unlisted = self._ledger.unlisted()
        self._ledger.read_pod_resources(listing, began)
        self._publish()
        if self._ledger.unlisted() != unlisted:
            self.pods_wanted.set()
        return listing

    def _judge_readmission(self, kubelet: KubeletStart | None, listing: PodListing | None) -> None:
        if kubelet is None or kubelet == self._readmitted:
            self._bus.readmitting.publish(False)
        elif (
            self._ledger.is_readmitted(listing)
            or not self._pod_resources.socket.exists()  # so we will never know
            or time.monotonic() > kubelet.at + READMISSION_LIMIT_SECONDS
        ):
            self._readmitted = kubelet  # published at the next look: the rest are just behind
        else:
            self._bus.readmitting.publish(True)

    def _ask_for_resend(self) -> None:
        self._bus.resends.publish(self._bus.resends.value + 1)

    def _note(self, source: str, problem: str) -> None:
        if problem and problem != self._problems[source]:
            log.warning("holdings may be out of date", reason=problem)
        self._problems[source] = problem

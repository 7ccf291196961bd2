"""Keeps NVML open, probes each GPU and listens for events, all on threads of their own.

Each GPU takes one call at a time, so one that hangs or fails delays no other. NVML is opened anew
when every GPU refuses, which is how a reloaded driver looks. It stays open while a GPU is only
slow: closing it would let a cold GPU go cold again.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

import structlog
from msgspec.structs import replace

from agent.aio.backoff import Backoff
from agent.aio.threads import in_thread
from agent.aio.topic import Wakeup
from agent.notice import Notice
from agent.plugins.vgpu.calls import calls
from agent.plugins.vgpu.hardware import Gpu, GpuEvent, Nvml, NvmlError, Reading, Session
from agent.plugins.vgpu.pci import pcie_root
from agent.plugins.vgpu.placement import Links
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

T = TypeVar("T")

CALL_SECONDS = 15.0  # a cold GPU takes 6 s to answer, and a busy driver can stall for as long
SLOW_CALL_SECONDS = 30.0  # opening NVML, or mapping the links, takes seconds per GPU at worst
STRAGGLER_SECONDS = 1.0  # how long the GPUs that have answered wait for the others
WAIT_SECONDS = 2.0  # a wait for events cannot be cancelled, so a shutdown takes up to this long
EVENT_GAP_SECONDS = 0.005  # lets an event's effect reach kubelet first, and tames a storm
LINK_XIDS = {74, *range(144, 151), 155, 156}  # after these, links may be down


class Listener(Protocol):
    def on_probe(self, gpu: Gpu, reading: Reading) -> None: ...

    def on_progress(self) -> None:
        """Some GPUs have answered, and others are taking their time."""

    def on_scan(self, answered: set[str], errors: Mapping[str, str], problem: str) -> None:
        """A round is over. `errors` are by UUID; `problem` is what belongs to no known GPU."""

    def on_links(self, links: Links) -> None: ...

    def on_event(self, event: GpuEvent) -> None: ...


class Monitor:
    def __init__(
        self, nvml: Nvml, listener: Listener, metrics: Metrics, sysfs: Path, interval: float
    ) -> None:
        self._nvml = nvml
        self._listener = listener
        self._metrics = metrics
        self._sysfs = sysfs
        self._interval = interval
        self._unfinished: set[asyncio.Future[Any]] = set()
        self._gpus: dict[int, Gpu] = {}  # by index, which holds until NVML is closed
        self._probe_now = Wakeup()
        self._watched = asyncio.Event()  # set once a GPU of the open NVML reports events
        self._links_due = Wakeup()
        self._linked: dict[int, object] = {}  # the GPUs that answer, with the state of their fabric

    async def run(self) -> NoReturn:
        """Work until cancelled, and then start to let the driver go."""
        backoff = Backoff(0.25, min(5, self._interval), calm=30)
        while True:
            try:
                session = await self._open()
            except NvmlError as error:
                self._listener.on_scan(set(), {}, f"no NVIDIA driver ({error}); still looking")
            else:
                try:
                    await self._watch(session)
                finally:
                    closing = self._close(session)
                await asyncio.shield(closing)
            await asyncio.sleep(backoff.next())

    async def closed(self) -> None:
        """Wait until the driver has been let go, also by the plugins from before a reload.

        A hung call can put that off for ever.
        """
        while closing := calls().closing:
            await asyncio.wait(closing)

    async def _open(self) -> Session:
        def close_unwanted(late: asyncio.Future[Session]) -> None:
            if not late.exception():
                self._close(late.result())

        silence = asyncio.get_running_loop().call_later(
            SLOW_CALL_SECONDS,
            lambda: self._listener.on_scan(
                set(), {}, "the NVIDIA driver does not answer; see dmesg"
            ),
        )
        try:
            opening = await calls().start("open", self._nvml.open, name="nvml-open")
            try:
                return await asyncio.shield(opening)
            except asyncio.CancelledError:
                opening.add_done_callback(close_unwanted)
                raise
        finally:
            silence.cancel()

    def _close(self, session: Session) -> asyncio.Future[None]:
        """Close it once its last call has returned, without spending a thread on the wait."""
        closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        closed.add_done_callback(calls().closing.discard)
        calls().closing.add(closed)

        def close(_: object) -> None:
            closing = in_thread(session.close, name="nvml-close")
            closing.add_done_callback(lambda _: closed.set_result(None))

        asyncio.gather(*self._unfinished, return_exceptions=True).add_done_callback(close)
        return closed

    async def _watch(self, session: Session) -> None:
        """Probe until every GPU refuses."""
        self._gpus, self._linked = {}, {}
        self._watched.clear()
        async with asyncio.TaskGroup() as group:
            beside = [group.create_task(job(session)) for job in (self._listen, self._map_links)]
            mapped: dict[int, object] = {}
            while await self._scan(session) or self._unfinished:
                if self._linked != mapped:
                    mapped = dict(self._linked)
                    self._links_due.set()
                await self._probe_now.wait(self._interval)
            for task in beside:
                task.cancel()

    async def _scan(self, session: Session) -> set[int]:
        """Probe every GPU, and return the indexes of those that answer."""
        with self._metrics.timing_scan("vgpu"):
            try:
                count = await self._call("driver", session.count, CALL_SECONDS)
            except NvmlError as error:
                self._listener.on_scan(set(), {}, f"the NVIDIA driver does not answer ({error})")
                return set()
            progress = asyncio.get_running_loop().call_later(
                STRAGGLER_SECONDS, self._listener.on_progress
            )
            try:
                errors = await asyncio.gather(*(self._probe(session, i) for i in range(count)))
            finally:
                progress.cancel()

        failed = {index: error for index, error in enumerate(errors) if error}
        answered = set(range(count)) - failed.keys()
        nameless = [
            f"the GPU with index {index} does not answer ({error})"
            for index, error in failed.items()
            if index not in self._gpus
        ]
        self._listener.on_scan(
            {self._gpus[index].uuid for index in answered},
            {self._gpus[i].uuid: error for i, error in failed.items() if i in self._gpus},
            "; ".join(nameless) if count else "the NVIDIA driver sees no GPU",
        )
        return answered

    async def _probe(self, session: Session, index: int) -> str:
        """Return what went wrong, if anything."""
        known = self._gpus.get(index)

        def look() -> tuple[Gpu, Reading]:
            gpu = session.describe(index)
            same = known and known.pci_address == gpu.pci_address
            node = known.numa_node if known and same else _numa_node(self._sysfs, gpu)
            root = known.pcie_root if known and same else pcie_root(self._sysfs, gpu.pci_address)
            return replace(gpu, numa_node=node, pcie_root=root), session.read(index)

        try:
            self._gpus[index], reading = await self._call(index, look, CALL_SECONDS)
        except NvmlError as error:
            self._linked.pop(index, None)
            return str(error)
        self._linked[index] = reading.defects.get("fabric")
        if self._gpus[index].reports_events:
            self._watched.set()
        self._listener.on_probe(self._gpus[index], reading)
        return ""

    async def _map_links(self, session: Session) -> None:
        while await self._links_due.wait():
            ask = partial(session.links, sorted(self._linked))
            try:
                links = await self._call("links", ask, SLOW_CALL_SECONDS)
            except NvmlError as error:
                log.warning("gpu links unknown; placing by numa node alone", error=str(error))
                continue
            self._listener.on_links(
                {frozenset(self._gpus[i].uuid for i in pair): link for pair, link in links.items()}
            )

    async def _listen(self, session: Session) -> None:
        stopped = threading.Event()

        def next_event() -> GpuEvent | None:
            event = None
            while event is None and not stopped.is_set():
                event = session.wait(WAIT_SECONDS)
            return event

        backoff = Backoff(0.5, 30, calm=10)
        failure = Notice("waiting for gpu events failed", field="error")
        await self._watched.wait()
        try:
            while True:
                try:
                    if event := await in_thread(next_event, name="nvml-events"):
                        self._listener.on_event(event)
                        if event.xid in LINK_XIDS:
                            self._links_due.set()
                    await asyncio.sleep(EVENT_GAP_SECONDS)
                except NvmlError as error:
                    # The error does not say which GPU is at fault; a probe does.
                    self._probe_now.set()
                    failure.set(str(error))
                    await asyncio.sleep(backoff.next())
        finally:
            stopped.set()

    async def _call(self, key: int | str, call: Callable[[], T], deadline: float) -> T:
        try:
            running = await calls().start(key, call, name="nvml", deadline=deadline)
            self._unfinished.add(running)
            running.add_done_callback(self._unfinished.discard)
            async with asyncio.timeout(deadline):
                return await asyncio.shield(running)
        except TimeoutError:
            raise NvmlError(f"a call has hung for over {deadline:g} s") from None


def _numa_node(sysfs: Path, gpu: Gpu) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        node = int((sysfs / "bus/pci/devices" / gpu.pci_address / "numa_node").read_bytes())
        return node if node >= 0 else None
    return None

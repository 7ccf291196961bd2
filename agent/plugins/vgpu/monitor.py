"""Keeps NVML open, probes each GPU and listens for events, all on threads of their own.

Each GPU has its own serial executor, so one that hangs or fails delays no other. NVML is opened
anew when no GPU answers, which is how a reloaded driver looks.
"""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import structlog
from msgspec.structs import replace

from agent.aio.backoff import Backoff
from agent.aio.threads import SerialExecutor, in_thread
from agent.aio.topic import Wakeup
from agent.notice import Notice
from agent.plugins.vgpu.hardware import Gpu, GpuEvent, Nvml, NvmlError, Reading, Session
from agent.plugins.vgpu.placement import Links
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

T = TypeVar("T")

CALL_SECONDS = 5.0
SLOW_CALL_SECONDS = 30.0  # opening NVML, or mapping the links, takes seconds per GPU at worst
STRAGGLER_SECONDS = 1.0  # how long the GPUs that have answered wait for the others
WAIT_SECONDS = 2.0  # a wait for events cannot be cancelled, so a shutdown takes up to this long
EVENT_GAP_SECONDS = 0.005  # lets an event's effect reach kubelet first, and tames a storm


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
        self._executors: dict[int | str, SerialExecutor] = defaultdict(
            lambda: SerialExecutor("nvml")
        )
        self._gpus: dict[int, Gpu] = {}  # by index, which holds until NVML is closed
        self._probe_now = Wakeup()
        self._watched = asyncio.Event()  # set once a GPU of the open NVML reports events
        self._closing: asyncio.Future[None] | None = None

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
                    self._close(session)
                await self.closed()
            await asyncio.sleep(backoff.next())

    async def closed(self) -> None:
        """Wait until the driver has been let go. A hung call can put that off for ever."""
        if self._closing:
            await asyncio.shield(self._closing)

    async def _open(self) -> Session:
        def close_unwanted(late: asyncio.Future[Session]) -> None:
            if not late.exception():
                self._close(late.result())

        opening = in_thread(self._nvml.open, name="nvml-open")
        try:
            await asyncio.wait([opening], timeout=SLOW_CALL_SECONDS)
            if not opening.done():
                self._listener.on_scan(set(), {}, "the NVIDIA driver does not answer; see dmesg")
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(close_unwanted)
            raise

    def _close(self, session: Session) -> None:
        self._closing = in_thread(session.close, name="nvml-close")

    async def _watch(self, session: Session) -> None:
        """Probe until no GPU answers."""
        self._gpus = {}
        self._watched.clear()
        mapped: set[int] = set()
        async with asyncio.TaskGroup() as group:
            beside = [group.create_task(self._listen(session))]
            while answered := await self._scan(session):
                if not answered <= mapped:
                    mapped |= answered
                    beside.append(group.create_task(self._map_links(session, sorted(answered))))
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
            return replace(gpu, numa_node=node), session.read(index)

        try:
            self._gpus[index], reading = await self._call(index, look, CALL_SECONDS)
        except NvmlError as error:
            return str(error)
        if self._gpus[index].reports_events:
            self._watched.set()
        self._listener.on_probe(self._gpus[index], reading)
        return ""

    async def _map_links(self, session: Session, indexes: list[int]) -> None:
        try:
            links = await self._call("links", lambda: session.links(indexes), SLOW_CALL_SECONDS)
        except NvmlError as error:
            log.warning("gpu links unknown; placing by numa node alone", error=str(error))
            return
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
                    await asyncio.sleep(EVENT_GAP_SECONDS)
                except NvmlError as error:
                    # The error does not say which GPU is at fault; a probe does.
                    self._probe_now.set()
                    failure.set(str(error))
                    await asyncio.sleep(backoff.next())
        finally:
            stopped.set()

    async def _call(self, executor: int | str, call: Callable[[], T], deadline: float) -> T:
        try:
            return await self._executors[executor].call(call, deadline=deadline)
        except TimeoutError:
            raise NvmlError(f"a call has hung for over {deadline:g} s") from None


def _numa_node(sysfs: Path, gpu: Gpu) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        node = int((sysfs / "bus/pci/devices" / gpu.pci_address / "numa_node").read_bytes())
        return node if node >= 0 else None
    return None

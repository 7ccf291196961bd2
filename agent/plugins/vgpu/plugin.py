"""The vGPU plugin: a few thin loops that keep one inventory current."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import structlog
from asyncinotify import Mask
from msgspec.structs import replace
from prometheus_client.metrics_core import Metric

from agent.aio.threads import SerialExecutor
from agent.aio.topic import Topic, Wakeup, subscribe
from agent.devices.lists import owns
from agent.devices.model import Allocation, ContainerEdits, Device, DeviceShare, Inventory
from agent.devices.topics import Bus
from agent.host.boot import read_boot_id
from agent.host.store import Store, StoreError
from agent.host.watch import NAMES_CHANGE, watch_directory
from agent.plugins.vgpu import predecessor, usage
from agent.plugins.vgpu.allocator import Allocator
from agent.plugins.vgpu.edits import PLUGIN, HostFiles
from agent.plugins.vgpu.hardware import Nvml
from agent.plugins.vgpu.host import Host, prepare_host
from agent.plugins.vgpu.inventory import advice, device_of
from agent.plugins.vgpu.monitor import Monitor
from agent.plugins.vgpu.nvml import SystemNvml
from agent.plugins.vgpu.partitioning import Partition, node_labels
from agent.plugins.vgpu.processes import Owner, owner_of
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.shares import held_without_limits, shares_of
from agent.plugins.vgpu.state import GpuState, Memory
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

FILE_SECONDS = 5.0
CHORES_DELAY_SECONDS = 0.02  # kubelet hears of a change before the disk and the log do
STANDBY_POLL_SECONDS = 0.2  # a plugin that is killed leaves its socket, so inotify says nothing


class VgpuPlugin:
    name = PLUGIN

    def __init__(
        self,
        settings: VgpuSettings,
        paths: Paths,
        bus: Bus,
        metrics: Metrics,
        nvml: Nvml | None = None,
    ) -> None:
        self._settings, self._paths, self._bus, self._metrics = settings, paths, bus, metrics
        self._interval = settings.health.probe_interval
        self._gpu_state = GpuState(
            settings.health, bus.cordons, metrics, self._state_changed, self._faulted
        )
        self._allocator = Allocator(settings, bus, self._gpu_state)
        self._monitor = Monitor(
            nvml or SystemNvml(), self._gpu_state, metrics, paths.sysfs, self._interval
        )
        self._store = Store(paths.runtime_dir / "vgpu.json", Memory)
        self._files, self._proc = SerialExecutor("vgpu-files"), SerialExecutor("vgpu-proc")
        self._host = Host(HostFiles(paths.dev))
        self._owners: dict[int, Owner] = {}
        self._predecessor = ""
        self._cordon_note = ""
        self._scanned = False
        self._chores = Wakeup()
        self._inventory = Inventory()
        self._publish: Callable[[Inventory], None] = lambda _: None

    def serves(self, resource: str) -> bool:
        # Whatever we call the GPUs, pods that got them from the old plugin still occupy them.
        return resource in self._settings.resource_names or resource in predecessor.RESOURCES

    def stakes(self, allocation: Allocation) -> Sequence[DeviceShare]:
        return shares_of(allocation)

    def fewer_ids(self, resource: str) -> str:
        return "lower plugins.vgpu.splitCount"

    def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> Sequence[str]:
        return self._allocator.placement(resource).choose(available, must_include, size)

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        return self._allocator.allocate(resource, ids, self._host)

    async def run(self, publish: Callable[[Inventory], None]) -> None:
        self._publish, self._scanned = publish, False
        self._allocator.history.note_lists(self._bus.device_lists.value.values())
        self._allocator.history.note_allocations(self._allocations())
        saved, boot_id = await self._store.load(), read_boot_id(self._paths.proc)
        if saved is None or saved.boot_id != boot_id:
            saved = Memory(boot_id)
        self._gpu_state.recall(saved)
        self._gpu_state.clear_uncordoned()
        await self._prepare_host()
        self._predecessor = predecessor.find_predecessor(self._paths.device_plugin_dir, "")
        self._refresh()
        with self._metrics.collecting(self._gauges):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._drive())
                group.create_task(self._follow_bus())
                group.create_task(self._follow_allocations())
                group.create_task(self._keep_host_prepared(group))
                group.create_task(self._follow_predecessor(group))
                group.create_task(self._do_chores(saved))

    def _state_changed(self) -> None:
        self._scanned = True
        self._allocator.follow_state()
        self._refresh()

    def _faulted(self, uuid: str) -> None:
        """Describe only that GPU anew, unless remapping ties the others' IDs to it."""
        if (
            partition := self._allocator.partitions.get(uuid)
        ) and not self._settings.legacy_preferred:
            faulty = self._device(partition, set(), set())
            devices = tuple(faulty if d.name == uuid else d for d in self._inventory.devices)
            if devices != self._inventory.devices:
                self._inventory = replace(self._inventory, devices=devices)
                self._publish(self._inventory)
            self._chores.set()
        else:
            self._state_changed()

    def _refresh(self) -> None:
        # Standing by cannot wait for the driver: held IDs would be registered meanwhile.
        if not (self._scanned or self._predecessor or self._inventory.standby):
            return
        partitions = list(self._allocator.partitions.values())
        surplus = self._allocator.surplus_virtual_ids()
        spared = held_without_limits(self._allocations()) if self._host.limits_problem else set()
        notes = [self._cordon_note, self._gpu_state.problem]
        if self._predecessor:
            notes.append(
                f"another GPU plugin still answers on {self._predecessor}; "
                "waiting, and taking over when it is gone"
            )
        self._inventory = Inventory(
            devices=tuple(self._device(partition, surplus, spared) for partition in partitions),
            notes=(*filter(None, notes), *advice(self._settings, partitions, self._host)),
            labels=node_labels(partitions),
            standby=bool(self._predecessor),
            pending=not self._scanned,
        )
        self._publish(self._inventory)
        self._chores.set()

    def _device(self, partition: Partition, surplus: set[str], spared: set[str]) -> Device:
        uuid, problem = partition.gpu.uuid, self._host.limits_problem
        unhealthy_reason = self._gpu_state.unhealthy_reason(uuid)
        obstacle = "waiting for its first answer" if uuid in self._gpu_state.unconfirmed else ""
        if uuid in spared:  # a starting kubelet would fail them over a file that they never use
            return device_of(partition, unhealthy_reason, problem, surplus)
        return device_of(partition, unhealthy_reason or problem, obstacle, surplus)

    async def _drive(self) -> NoReturn:
        """Keep NVML open, except while the whole plugin is cordoned."""
        while True:
            if not self._is_cordoned():
                self._cordon_note = ""
                async with asyncio.TaskGroup() as group:
                    monitor = group.create_task(self._monitor.run())
                    await self._until(self._is_cordoned)
                    monitor.cancel()
            self._gpu_state.lose_sight()
            async with asyncio.TaskGroup() as group:
                closing = group.create_task(self._report_closing())
                await self._until(lambda: not self._is_cordoned())
                closing.cancel()

    async def _report_closing(self) -> None:
        self._cordon_note = "cordoned: waiting for NVML's last calls to return"
        self._state_changed()
        await self._monitor.closed()
        self._cordon_note = "cordoned: NVML is shut down until `device-agent uncordon vgpu`"
        self._refresh()

    def _is_cordoned(self) -> bool:
        return PLUGIN in self._bus.cordons.value.names

    async def _until(self, condition: Callable[[], bool]) -> None:
        changed = subscribe(self._bus.cordons)
        while not condition():
            await changed.wait()

    async def _follow_bus(self) -> None:
        topics: list[Topic[Any]] = [self._bus.cordons]
        if self._settings.legacy_preferred:
            topics += [self._bus.allocations, self._bus.device_lists]
        changed = subscribe(*topics)
        while await changed.wait():
            self._gpu_state.clear_uncordoned()
            self._refresh()

    async def _follow_allocations(self) -> None:
        async for _ in self._bus.allocations:
            self._allocator.history.note_allocations(self._allocations())
            if self._host.limits_problem:
                self._refresh()

    def _allocations(self) -> list[Allocation]:
        allocations = self._bus.allocations.value
        return [held for held in allocations if self.serves(held.resource) or owns(self, held)]

    async def _prepare_host(self) -> None:
        mounted = {m.host_path for held in self._bus.allocations.value for m in held.answer.mounts}
        prepare = partial(prepare_host, self._settings, self._paths, mounted)
        try:
            self._host = await self._files.call(prepare, deadline=FILE_SECONDS)
        except TimeoutError:
            if self._settings.limit_library:
                problem = "the file system of limitLibrary or of stateDir does not answer"
                self._host = Host(self._host.files, problem)

    async def _keep_host_prepared(self, group: asyncio.TaskGroup) -> None:
        changed, library = Wakeup(), self._settings.limit_library

        def on_change(name: str | None) -> None:
            if library and name in (None, library.name):
                changed.set()

        if library:
            mask = NAMES_CHANGE | Mask.CLOSE_WRITE | Mask.ATTRIB
            group.create_task(watch_directory(library.parent, on_change, mask))
        while True:
            await changed.wait(self._interval)
            before = self._host
            await self._prepare_host()
            if self._host != before:
                self._refresh()

    async def _follow_predecessor(self, group: asyncio.TaskGroup) -> None:
        directory, changed = self._paths.device_plugin_dir, Wakeup()

        def on_change(name: str | None) -> None:
            if name is None or name in predecessor.SOCKETS:
                changed.set()

        group.create_task(watch_directory(directory, on_change))
        woken = False
        while True:
            # A socket appears a moment before it listens, so each change gets a second look.
            soon = woken or self._predecessor
            woken = await changed.wait(STANDBY_POLL_SECONDS if soon else self._interval)
            found = predecessor.find_predecessor(directory, self._predecessor)
            if found != self._predecessor:
                self._predecessor = found
                self._refresh()

    async def _do_chores(self, saved: Memory) -> None:
        """Save what a restart must not forget, log what is new, and name the GPUs' processes."""
        complaint = ""
        logged: Sequence[str] = ()
        while await self._chores.wait():
            await asyncio.sleep(CHORES_DELAY_SECONDS)
            if (memory := self._gpu_state.memory(saved.boot_id)) != saved:
                try:
                    await self._store.save(memory)
                    saved, complaint = memory, ""
                except StoreError as error:
                    if str(error) != complaint:
                        log.warning("gpu faults would not outlast a restart", error=str(error))
                    complaint = str(error)
            # Having no driver is nothing to worry about on a node that has no GPUs.
            say = log.warning if self._gpu_state.gpus else log.info
            for note in self._inventory.notes:
                if note not in logged:
                    say("gpu note", note=note)
            logged = self._inventory.notes
            await self._name_processes()

    async def _name_processes(self) -> None:
        pids = {
            pid for reading in self._gpu_state.readings.values() for pid in reading.process_bytes
        }
        self._owners = {pid: owner for pid, owner in self._owners.items() if pid in pids}
        if new := pids - self._owners.keys():
            with contextlib.suppress(TimeoutError):
                self._owners |= await self._proc.call(
                    lambda: {pid: owner_of(self._paths.proc, pid) for pid in new},
                    deadline=FILE_SECONDS,
                )

    def _gauges(self) -> Iterator[Metric]:
        gpu_state, partitions, allocations = (
            self._gpu_state,
            self._allocator.partitions,
            self._bus.allocations.value,
        )
        yield from usage.gpu_gauges(list(partitions.values()), gpu_state.readings)
        yield from usage.holder_gauges(partitions, self._allocations())
        yield usage.process_gauge(gpu_state.readings, self._owners, allocations)

"""Serves Intel FPGAs: scans for cards, follows the mode, and keeps the CDI specs in place.

A card's IDs are part of its resource name, so resources come and go as cards are programmed.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import structlog

from agent.aio.threads import SerialExecutor
from agent.aio.topic import subscribe
from agent.devices.model import Allocation, ContainerEdits, DeviceShare, Inventory
from agent.devices.topics import Bus
from agent.errors import AllocationError
from agent.host.store import StoreError
from agent.notice import Notice
from agent.plugins.fpga import cdi, hook_errors, modes, sysfs
from agent.plugins.fpga.names import AF_PREFIX, MODE_LABEL, REGION_PREFIX, Mode
from agent.plugins.fpga.override import ANNOTATION, ModeOverride
from agent.plugins.fpga.settings import DRIVER, FpgaSettings
from agent.settings.types import Paths
from agent.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from agent.plugins.fpga.claims import FpgaClaims

log = structlog.get_logger()

# Sysfs announces no change, so it is polled. At this rate a few cards cost under 0.1 % of a core.
SCAN_SECONDS = 5.0
# Both take a millisecond unless a driver or a disk hangs.
DEADLINE_SECONDS = 2.0


class FpgaPlugin:
    name = "fpga"

    def __init__(self, settings: FpgaSettings, paths: Paths, bus: Bus, metrics: Metrics) -> None:
        self._settings = settings
        self._paths = paths
        self._bus = bus
        self._metrics = metrics
        self._override = ModeOverride(paths.state_dir)
        self._scans = SerialExecutor("fpga-scan")
        self._writes = SerialExecutor("fpga-cdi")
        self._cards: tuple[sysfs.Card, ...] = ()
        self._scanned = False
        self._mode = settings.mode
        self._card_mode: Mode = "region"
        """The last mode that served whole cards, for an ID that was picked just before `af`."""
        self._problems: dict[str, str] = {}
        self._hook_errors: list[str] = []
        self._notice = Notice("fpga problem")

    async def run(self, publish: Callable[[Inventory], None]) -> None:
        changed = subscribe(self._bus.node_annotations, self._bus.allocations, self._bus.claims)
        await self._override.load()
        published, scan_due = None, 0.0
        while True:
            await changed.wait(timeout=scan_due - time.monotonic())
            if time.monotonic() >= scan_due:
                await self._scan()
                scan_due = time.monotonic() + SCAN_SECONDS
            self._follow_mode()
            partition = modes.partition(self._cards, self._mode)
            await self._keep_specs(partition.units)
            if (inventory := self._inventory(partition)) != published:
                publish(published := inventory)
            await self._remember_mode()

    def serves(self, resource: str) -> bool:
        return resource.startswith((AF_PREFIX, REGION_PREFIX)) or resource == DRIVER.name

    def stakes(self, allocation: Allocation) -> Sequence[DeviceShare]:
        return modes.shares(allocation)

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        # The resource decides, not the mode in force: kubelet may not have heard of a change yet.
        mode = "af" if resource.startswith(AF_PREFIX) else self._card_mode
        units = modes.pick(modes.partition(self._cards, mode).units, resource, ids)
        edits = modes.edits(units, mode, self._paths.dev)
        if problem := await self._write_specs(cdi.cards_named_in(edits)):
            raise AllocationError(problem)
        return edits

    def claims(self) -> "FpgaClaims":
        from agent.plugins.fpga.claims import FpgaClaims

        return FpgaClaims(lambda: self._cards, self._paths.dev)

    async def _scan(self) -> None:
        try:
            with self._metrics.timing_scan(self.name):
                found, self._hook_errors = await self._scans.call(
                    self._look, deadline=DEADLINE_SECONDS
                )
        except OSError as error:
            self._problems["scan"] = f"cannot scan for cards: {_cause(error)}; the last scan holds"
        else:
            self._problems["scan"], self._scanned = "", True
            self._cards = sysfs.with_last_known(found, self._cards)

    def _look(self) -> tuple[tuple[sysfs.Card, ...], list[str]]:
        cards = sysfs.scan(self._paths.sysfs)
        return cards, hook_errors.read(self._paths.runtime_dir) if cards else []

    def _follow_mode(self) -> None:
        self._override.follow(self._bus.node_annotations.value)
        self._problems["annotation"] = self._override.problem
        mode = self._override.mode or self._settings.mode
        if self._settings.uses_dra and mode != "af":
            mode = "af"
            self._problems["annotation"] = (
                f"DRA serves only mode af; take {ANNOTATION} off the Node"
            )
        if mode != self._mode:
            log.info("fpga mode changed", mode=mode, was=self._mode)
        self._mode = mode
        if mode != "af":
            self._card_mode = mode

    async def _remember_mode(self) -> None:
        try:
            await self._override.save()
        except StoreError as error:
            self._problems["store"] = f"the mode will be forgotten at the next start: {error}"
        else:
            self._problems["store"] = ""

    async def _keep_specs(self, units: Iterable[modes.Unit]) -> None:
        """Held cards need theirs in any mode, and before their driver has loaded."""
        cards = {
            card
            for allocation in self._allocations()
            for card in cdi.cards_named_in(allocation.answer)
        }
        if self._mode == "region":
            cards.update(unit.device.name for unit in units)
        self._problems["cdi"] = await self._write_specs(sorted(cards))

    async def _write_specs(self, cards: Sequence[str]) -> str:
        """Return what went wrong, if anything."""
        if not cards:
            return ""
        try:
            await self._writes.call(
                lambda: cdi.write_specs(cards, self._paths, self._settings.bitstream_dir),
                deadline=DEADLINE_SECONDS,
            )
        except OSError as error:
            return (
                f"cannot write CDI specs to {self._paths.cdi_dir}: {_cause(error)}; "
                "make it writable or correct host.cdiDir"
            )
        return ""

    def _inventory(self, partition: modes.Partition) -> Inventory:
        problems = [*filter(None, self._problems.values()), *self._hook_errors, *partition.left_out]
        self._notice.set(*problems)

        notes = problems if problems or self._cards else ["no card found; still looking"]
        if self._override.mode == self._mode:
            notes.append(f"mode {self._mode} is set by the Node annotation {ANNOTATION}")
        devices = modes.devices(partition.units, self._allocations())
        if self._settings.uses_dra:
            from agent.plugins.fpga.claims import as_claimable

            devices = as_claimable(devices, self._cards)
        return Inventory(
            devices=tuple(devices),
            notes=tuple(notes),
            labels={MODE_LABEL: self._mode} if partition.units else {},
            pending=not self._scanned,
        )

    def _allocations(self) -> list[Allocation]:
        return [allocation for allocation in self._bus.held() if self.serves(allocation.resource)]


def _cause(error: OSError) -> str:
    return str(error) or f"no answer within {DEADLINE_SECONDS:g} s"

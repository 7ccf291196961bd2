"""What is known of this node's GPUs since it booted: which there are, and what faults they have."""

import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from agent.aio.topic import Topic
from agent.devices.topics import Cordons
from agent.plugins.vgpu.edits import PLUGIN
from agent.plugins.vgpu.hardware import Gpu, GpuEvent, Reading
from agent.plugins.vgpu.health import Fault, after_event, after_probe
from agent.plugins.vgpu.placement import Links
from agent.plugins.vgpu.settings import HealthSettings
from agent.telemetry.metrics import Metrics


class Memory(Struct, frozen=True):
    """What outlasts a restart of the agent, but not a reboot."""

    boot_id: str = ""
    gpus: dict[str, Gpu] = {}
    faults: dict[str, Fault] = {}


class GpuState:
    """Listens to the monitor. Calls `faulted` for one GPU's new fault, `changed` for the rest."""

    def __init__(
        self,
        settings: HealthSettings,
        cordons: Topic[Cordons],
        metrics: Metrics,
        changed: Callable[[], None],
        faulted: Callable[[str], None],
    ) -> None:
        self.gpus: dict[str, Gpu] = {}
        self.unconfirmed: set[str] = set()
        """GPUs from before a restart or a cordon, which have neither answered nor failed since."""
        self.readings: dict[str, Reading] = {}
        self.links: Links = {}
        self.problem = ""
        self._faults: dict[str, Fault] = {}
        self._silent: dict[str, str] = {}
        self._may_have_changed = False
        self._settings = settings
        self._cordons = cordons
        self._metrics = metrics
        self._changed = changed
        self._faulted = faulted

    def memory(self, boot_id: str) -> Memory:
        return Memory(boot_id, dict(self.gpus), dict(self._faults))

    def recall(self, memory: Memory) -> None:
        self.unconfirmed |= memory.gpus.keys() - self.gpus.keys()
        self.gpus = memory.gpus | self.gpus
        self._faults = memory.faults | self._faults

    def lose_sight(self) -> None:
        """The driver is being let go, and other GPUs may be there when it is back."""
        self.unconfirmed = set(self.gpus)
        self.readings, self.problem = {}, ""
        self._may_have_changed = True

    def clear_uncordoned(self) -> None:
        self._faults = {
            uuid: fault
            for uuid, fault in self._faults.items()
            if fault.uncordons == self._uncordons(uuid)
        }

    def unhealthy_reason(self, uuid: str) -> str:
        """Say why the GPU is unhealthy, if it is."""
        fault = self._faults.get(uuid)
        return fault.explain(uuid, self._settings) if fault else self._silent.get(uuid, "")

    def is_broken(self, uuid: str) -> bool:
        """A GPU that is only waiting out its quiet period does work."""
        return uuid in self._silent or (uuid in self._faults and self._faults[uuid].grave)

    def on_probe(self, gpu: Gpu, reading: Reading) -> None:
        uuid = gpu.uuid
        self.gpus[uuid], self.readings[uuid] = gpu, reading
        self.unconfirmed.discard(uuid)
        self._silent.pop(uuid, None)
        before = self._faults.pop(uuid, None)
        now, uncordons = time.monotonic(), self._uncordons(uuid)
        if fault := after_probe(before, reading, self._settings, now=now, uncordons=uncordons):
            self._faults[uuid] = fault

    def on_progress(self) -> None:
        self._changed()

    def on_scan(self, answered: set[str], errors: Mapping[str, str], problem: str) -> None:
        self.unconfirmed, self.problem = set(), problem
        if self._may_have_changed and not problem:
            self._may_have_changed = False
            self.gpus = {uuid: self.gpus[uuid] for uuid in answered | errors.keys()}
        for uuid in self.gpus.keys() - answered:
            self.readings.pop(uuid, None)
            if uuid in errors:
                self._silent[uuid] = f"does not answer ({errors[uuid]})"
            else:
                self._silent[uuid] = problem or "the driver no longer lists it"
        self._changed()

    def on_links(self, links: Links) -> None:
        self.links = {**self.links, **links}
        self._changed()

    def on_event(self, event: GpuEvent) -> None:
        uuid = event.uuid
        before, now, uncordons = self._faults.get(uuid), time.monotonic(), self._uncordons(uuid)
        fault = after_event(before, event, self._settings, now=now, uncordons=uncordons)
        if fault and fault is not before:
            self._faults[uuid] = fault
            self._faulted(uuid)
        if event.kind == "xid":
            self._metrics.counter(
                "gpu_xid_errors_total", "XID events, ignored ones included.", ["gpu", "xid"]
            ).labels(uuid, event.xid).inc()
        else:
            self._metrics.counter(
                "gpu_ecc_errors_total", "ECC events, single_bit or double_bit.", ["gpu", "kind"]
            ).labels(uuid, event.kind).inc()

    def _uncordons(self, uuid: str) -> int:
        counts = self._cordons.value.uncordons
        return counts.get(uuid, 0) + counts.get(PLUGIN, 0)

"""Simulated GPUs, behind the same interface as NVML."""

import itertools
import queue
from collections.abc import Mapping, Sequence
from itertools import combinations

from agent.devices.simulator import Simulator
from agent.host.files import write_atomically
from agent.plugins.vgpu.edits import VISIBLE_DEVICES
from agent.plugins.vgpu.hardware import MIB, Gpu, GpuEvent, Link, Reading
from agent.settings.types import Paths


class VgpuSimulator(Simulator):
    """Two GPUs in four slices each, whose faults pass quickly."""

    settings = {"splitCount": 4, "health": {"quietPeriod": "2s", "probeInterval": "0.5s"}}

    def __init__(self, paths: Paths) -> None:
        super().__init__(paths)
        self.adapter: SimulatedNvml = SimulatedNvml(2)
        self._pids = itertools.count(1000)

    def start_container(self, pod_uid: str, envs: Mapping[str, str]) -> None:
        """Start a process of the pod on each GPU that it was given."""
        processes = self.adapter.processes
        for uuid in filter(None, envs.get(VISIBLE_DEVICES, "").split(",")):
            pid = next(self._pids)
            cgroup = f"0::/kubepods/pod{pod_uid}/{pid:064x}\n"
            write_atomically(self.paths.proc / str(pid) / "cgroup", cgroup.encode())
            processes[uuid] = processes.get(uuid, {}) | {pid: 3072 * MIB}


class SimulatedNvml:
    def __init__(self, count: int) -> None:
        self.gpus = [
            Gpu(
                uuid=f"GPU-{letter * 8}-0000-4000-8000-000000000000",
                model="Tesla T4",
                pci_address=f"0000:{0x1A + index:02x}:00.0",
                memory_mib=16384,
                minor=index,
            )
            for index, letter in enumerate("abcdef"[:count])
        ]
        self.processes: dict[str, dict[int, int]] = {}
        """Bytes of GPU memory, by GPU UUID and process ID."""
        self._events: queue.SimpleQueue[GpuEvent] = queue.SimpleQueue()

    def raise_xid(self, uuid: str, xid: int) -> None:
        self._events.put(GpuEvent(uuid, "xid", xid))

    def open(self) -> "SimulatedNvml":
        return self

    def count(self) -> int:
        return len(self.gpus)

    def describe(self, index: int) -> Gpu:
        return self.gpus[index]

    def read(self, index: int) -> Reading:
        processes = dict(self.processes.get(self.gpus[index].uuid, {}))
        load = min(30 * len(processes), 100)
        return Reading(
            memory_used_bytes=256 * MIB + sum(processes.values()),
            utilization_percent=load,
            temperature_celsius=35 + load // 3,
            power_milliwatts=15_000 + 550 * load,
            process_bytes=processes,
        )

    def links(self, indexes: Sequence[int]) -> Mapping[tuple[int, int], Link]:
        return dict.fromkeys(combinations(indexes, 2), Link(ancestor=30))

    def wait(self, seconds: float) -> GpuEvent | None:
        try:
            return self._events.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        pass

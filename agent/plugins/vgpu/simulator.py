"""Simulated GPUs and disks, behind the same interfaces as NVML and lvm."""

import queue
from collections.abc import Mapping, Sequence
from itertools import combinations

from agent.plugins.vgpu.hardware import MIB, Gpu, GpuEvent, Link, Reading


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

"""Times placement and Allocate without gRPC, and an agent with MIG: `python -m benchmarks.vgpu`."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import combinations
from pathlib import Path

from agent.devices.topics import Bus
from agent.plugins.vgpu.allocator import Allocator
from agent.plugins.vgpu.edits import HostFiles
from agent.plugins.vgpu.hardware import Gpu, Link, Reading
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.state import GpuState
from agent.telemetry.metrics import Metrics
from benchmarks.figure import Figure, print_figures
from benchmarks.kubelet import Kubelet
from benchmarks.rig import GPUS, Process, Rig, rig
from tests.support.nvml import a100
from tests.support.wait import wait_until

RESOURCE = "nvidia.com/gpu"
CALLS = 50
TOPOLOGIES = 20
STARTS = 9
INSTANCES = 7
SETTLE_SECONDS = 15  # on a busy machine, the imports that follow registration take this long
IDLE_SECONDS = 60


def measure() -> list[Figure]:
    figures = [
        Figure(
            f"Placement of 4 slices among 16 GPUs, `{policy}`",
            max(_placement_ms(16, 10, 4, policy, seed, free=0.3) for seed in range(TOPOLOGIES)),
            "ms",
            at_most=2,
            detail=f"the slowest of {TOPOLOGIES} random topologies",
        )
        for policy in ("spread", "pack")
    ]
    return [
        *figures,
        Figure("Placement of 16 whole GPUs among 32", _placement_ms(32, 1, 16), "ms"),
        Figure("Placement of 1 slice among 80", _placement_ms(8, 10, 1), "ms"),
        Figure("Placement of 1 slice among 10,000", _placement_ms(8, 1250, 1), "ms"),
        Figure("Allocate of 1 slice among 10,000", _allocate_ms(), "ms"),
        *_mig_figures(),
    ]


def _mig_figures() -> list[Figure]:
    seconds: dict[int, list[float]] = {0: [], INSTANCES: []}
    with rig() as node:
        for _ in range(STARTS):
            for instances, taken in seconds.items():
                with _serving(node, instances) as (agent, listed_at):
                    taken.append(listed_at - agent.started_at)
        with _serving(node, INSTANCES) as (agent, _):
            wait_until(lambda: node.get("/readyz").status == 200, "the agent", interval=0.2)
            time.sleep(SETTLE_SECONDS)
            before = agent.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            idle = (agent.cpu_seconds() - before) / IDLE_SECONDS * 100
    whole, mig = (statistics.median(taken) for taken in seconds.values())
    name = f"{GPUS} GPUs of {INSTANCES} MIG instances"
    detail = f"{mig * 1000:.0f} ms against {whole * 1000:.0f} ms, medians of {STARTS}"
    return [
        Figure(f"{name}: exec to the full list", mig / whole, "times whole GPUs", 1.5, detail),
        Figure(f"{name}: idle CPU", idle, "% of a core", 0.3, "three plugins, no API access"),
    ]


@contextlib.contextmanager
def _serving(node: Rig, instances: int) -> Iterator[tuple[Process, float]]:
    """Run the agent on GPUs with this many instances each, and say when kubelet had them all."""
    nvml = node.hardware.gpus
    for index in range(GPUS):
        nvml.change(index, model=a100().model, memory_mib=40960, mig=False, instances={})
        if instances:
            nvml.create_instances(index, *["1g.5gb"] * instances)
    command = node.agent(GPUS, {"plugins": {"vgpu": {"migStrategy": "single"}}})
    with contextlib.closing(Kubelet(node.plugin_dir)) as kubelet, node.running(command) as agent:
        at, listed = kubelet.plugin(RESOURCE).next_list()
        while sum(listed.values()) < GPUS * (instances or 1):
            at, listed = kubelet.plugin(RESOURCE).next_list()
        yield agent, at


def _allocator(gpus: int, settings: VgpuSettings, rng: random.Random) -> Allocator:
    bus = Bus()
    gpu_state = GpuState(settings.health, bus.cordons, Metrics(), lambda: None, lambda _: None)
    for index in range(gpus):
        gpu = Gpu(
            uuid=f"GPU-{rng.getrandbits(32):08x}-0000-4000-8000-{index:012x}",
            model="NVIDIA A100",
            pci_address=f"0000:{index:02x}:00.0",
            memory_mib=81920,
            numa_node=index * 2 // gpus,
        )
        gpu_state.on_probe(gpu, Reading())
    pairs = map(frozenset, combinations(gpu_state.gpus, 2))
    gpu_state.on_links({pair: Link(rng.randrange(3), rng.choice([10, 30, 50])) for pair in pairs})
    allocator = Allocator(settings, bus, gpu_state)
    allocator.follow_state()
    return allocator


def _placement_ms(
    gpus: int, split: int, size: int, policy: str = "spread", seed: int = 0, free: float = 1
) -> float:
    rng = random.Random(seed)
    allocator = _allocator(gpus, VgpuSettings(split_count=split, policy=policy), rng)
    # Each GPU keeps a free slice, so that all of them are candidates.
    ids = [
        slice_id
        for partition in allocator.partitions.values()
        for slice_id in partition.ids
        if slice_id == partition.ids[0] or rng.random() < free
    ]
    rng.shuffle(ids)
    placement = allocator.placement(RESOURCE)
    return _median_ms(ids, lambda available: placement.choose(available, (), size))


def _allocate_ms() -> float:
    library = Path("/usr/local/vgpu/libvgpu.so")
    settings = VgpuSettings(split_count=1250, limit_library=library)
    allocator, host = _allocator(8, settings, random.Random(0)), Host(HostFiles(Path("/dev")))
    ids = [next(iter(allocator.partitions.values())).ids[0]]
    return _median_ms(ids, lambda chosen: allocator.allocate(RESOURCE, chosen, host))


def _median_ms(ids: list[str], call: Callable[[list[str]], object]) -> float:
    times = []
    for _ in range(CALLS):
        fresh = ",".join(ids).split(",")  # like strings off the wire, these have no hash yet
        started = time.perf_counter()
        call(fresh)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


if __name__ == "__main__":
    print_figures(measure())

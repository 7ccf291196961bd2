"""The gauges of each GPU and of the containers on it, worked out from memory at a scrape. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.metrics_core import Metric

from agent.core.devices import Holding
from agent.plugins.vgpu.hardware import MIB, Reading
from agent.plugins.vgpu.processes import Owner
from agent.plugins.vgpu.slicing import Cut
from agent.plugins.vgpu.stakes import record_of, stakes_of
from agent.telemetry.metrics import Samples, gauge_family

GPU = ["gpu"]
CONTAINER = ["gpu", "namespace", "pod", "container"]


def gpu_gauges(cuts: Sequence[Cut], readings: Mapping[str, Reading]) -> Iterator[Metric]:
    def measured(pick: Callable[[Reading], int | None], per_unit: int = 1) -> Samples:
        values = ((uuid, pick(reading)) for uuid, reading in readings.items())
        return (([uuid], value / per_unit) for uuid, value in values if value is not None)

    yield gauge_family(
        "gpu_info",
        "Always 1; says what each GPU is.",
        ["gpu", "model", "pci_address", "resource"],
        (([c.gpu.uuid, c.gpu.model, c.gpu.pci_address, c.resource], 1) for c in cuts),
    )
    yield gauge_family(
        "gpu_slices", "Slices the GPU is cut into.", GPU, (([c.gpu.uuid], len(c.ids)) for c in cuts)
    )
    yield gauge_family(
        "gpu_memory_total_bytes",
        "Memory of the GPU.",
        GPU,
        (([cut.gpu.uuid], cut.gpu.memory_mib * MIB) for cut in cuts),
    )
    yield gauge_family(
        "gpu_memory_used_bytes", "GPU memory in use.", GPU, measured(lambda r: r.memory_used_bytes)
    )
    yield gauge_family(
        "gpu_utilization_ratio",
        "Share of the time in which the GPU ran a kernel.",
        GPU,
        measured(lambda r: r.utilization_percent, 100),
    )
    yield gauge_family(
        "gpu_temperature_celsius",
        "GPU temperature.",
        GPU,
        measured(lambda r: r.temperature_celsius),
    )
    yield gauge_family(
        "gpu_power_watts", "Power the GPU draws.", GPU, measured(lambda r: r.power_milliwatts, 1000)
    )


def holder_gauges(cuts: Mapping[str, Cut], holdings: Sequence[Holding]) -> Iterator[Metric]:
    # By ID, because an init container shares its slices with the containers after it.
    promised_by_id: dict[str, dict[str, int]] = {uuid: {} for uuid in cuts}
    slices: Counter[tuple[str, ...]] = Counter()
    promised: Counter[tuple[str, ...]] = Counter()
    for holding in holdings:
        record = record_of(holding)
        for stake in stakes_of(holding):
            uuid, size = stake.device, 0
            labels = (uuid, holding.namespace, holding.pod or holding.pod_uid, holding.container)
            slices[labels] += len(stake.ids)
            if record and uuid in record.gpus and uuid in cuts:
                size = record.gpus[uuid].slice_mib(cuts[uuid].gpu.memory_mib) * MIB
                promised[labels] += size * len(stake.ids)
            promised_by_id.setdefault(uuid, {}).update(dict.fromkeys(stake.ids, size))

    yield gauge_family(
        "gpu_slices_held",
        "Slices of the GPU that pods hold.",
        GPU,
        (([uuid], len(sizes)) for uuid, sizes in promised_by_id.items()),
    )
    yield gauge_family(
        "gpu_memory_promised_bytes",
        "Memory of the held slices.",
        GPU,
        (([uuid], sum(sizes.values())) for uuid, sizes in promised_by_id.items()),
    )
    yield gauge_family(
        "gpu_container_slices", "Slices a container really has of a GPU.", CONTAINER, slices.items()
    )
    yield gauge_family(
        "gpu_container_memory_promised_bytes",
        "Memory of a container's slices of a GPU.",
        CONTAINER,
        promised.items(),
    )


def process_gauge(
    readings: Mapping[str, Reading], owners: Mapping[int, Owner], holdings: Sequence[Holding]
) -> Metric:
    """A pod that holds no device goes by its UID, and the host's own processes by no name."""
    by_pod: dict[str, list[Holding]] = defaultdict(list)
    for holding in holdings:
        by_pod[holding.pod_uid].append(holding)

    def names(owner: Owner) -> tuple[str, str, str]:
        if not (held := by_pod.get(owner.pod_uid)):
            return "", owner.pod_uid, owner.container
        only = held[0].container if len({holding.container for holding in held}) == 1 else ""
        return held[0].namespace, held[0].pod or owner.pod_uid, owner.container or only

    used: Counter[tuple[str, ...]] = Counter()
    for uuid, reading in readings.items():
        for pid, size in reading.process_bytes.items():
            if pid in owners:
                used[uuid, *names(owners[pid])] += size
    return gauge_family(
        "gpu_container_memory_used_bytes",
        "GPU memory that a container's processes use.",
        CONTAINER,
        used.items(),
    )

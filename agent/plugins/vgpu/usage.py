"""The gauges of each GPU and of the containers on it, worked out from memory at a scrape. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.metrics_core import Metric

from agent.devices.model import Allocation
from agent.plugins.vgpu.hardware import MIB, Reading
from agent.plugins.vgpu.partitioning import Partition
from agent.plugins.vgpu.processes import Owner
from agent.plugins.vgpu.shares import record_of, shares_of
from agent.telemetry.metrics import Samples, gauge_family

GPU = ["gpu"]
CONTAINER = ["gpu", "namespace", "pod", "container"]


def gpu_gauges(
    partitions: Sequence[Partition], readings: Mapping[str, Reading]
) -> Iterator[Metric]:
    shown = {partition.gpu.uuid for partition in partitions}

    def measured(pick: Callable[[Reading], int | None], per_unit: int = 1) -> Samples:
        values = ((uuid, pick(reading)) for uuid, reading in readings.items() if uuid in shown)
        return (([uuid], value / per_unit) for uuid, value in values if value is not None)

    yield gauge_family(
        "gpu_info",
        "Always 1; says what each GPU is.",
        ["gpu", "model", "pci_address", "resource"],
        (
            ([each.gpu.uuid, each.gpu.model, each.gpu.pci_address, each.resource], 1)
            for each in partitions
        ),
    )
    yield gauge_family(
        "gpu_mig_info",
        "Always 1; says which GPU each MIG instance is a part of.",
        ["gpu", "parent", "profile"],
        (
            ([each.uuid, each.parent, each.profile], 1)
            for partition in partitions
            if (each := partition.gpu.instance)
        ),
    )
    yield gauge_family(
        "gpu_slices",
        "Slices the GPU is split into.",
        GPU,
        (([partition.gpu.uuid], len(partition.ids)) for partition in partitions),
    )
    yield gauge_family(
        "gpu_memory_total_bytes",
        "Memory of the GPU.",
        GPU,
        (([p.gpu.uuid], p.gpu.memory_mib * MIB) for p in partitions if p.gpu.memory_mib),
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


def holder_gauges(
    partitions: Mapping[str, Partition], allocations: Sequence[Allocation]
) -> Iterator[Metric]:
    # By ID, because an init container shares its slices with the containers after it.
    promised_by_id: dict[str, dict[str, int]] = {uuid: {} for uuid in partitions}
    slices: Counter[tuple[str, ...]] = Counter()
    promised: Counter[tuple[str, ...]] = Counter()
    for allocation in allocations:
        record = record_of(allocation)
        for share in shares_of(allocation):
            uuid, size = share.device, 0
            labels = (
                uuid,
                allocation.namespace,
                allocation.pod or allocation.pod_uid,
                allocation.container,
            )
            slices[labels] += len(share.ids)
            if record and uuid in record.gpus and uuid in partitions:
                size = record.gpus[uuid].slice_mib(partitions[uuid].gpu.memory_mib) * MIB
                promised[labels] += size * len(share.ids)
            sizes = dict.fromkeys(share.ids, size)
            if (claim := allocation.claim) and uuid in claim.amounts:
                sizes = {claim.uid: claim.amounts[uuid].get("memory", 0)}
                promised[labels] += sizes[claim.uid] - size
            promised_by_id.setdefault(uuid, {}).update(sizes)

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
    readings: Mapping[str, Reading], owners: Mapping[int, Owner], allocations: Sequence[Allocation]
) -> Metric:
    """A pod that holds no device goes by its UID, and the host's own processes by no name."""
    by_pod: dict[str, list[Allocation]] = defaultdict(list)
    for allocation in allocations:
        by_pod[allocation.pod_uid].append(allocation)

    def names(owner: Owner) -> tuple[str, str, str]:
        if not (held := by_pod.get(owner.pod_uid)):
            return "", owner.pod_uid, owner.container
        only = held[0].container if len({allocation.container for allocation in held}) == 1 else ""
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

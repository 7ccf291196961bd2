"""Puts what is known of the GPUs into the words of the device model. Pure."""

from collections.abc import Iterator, Sequence, Set

from agent.devices.model import Device
from agent.plugins.vgpu.edits import CDI_KIND
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.partitioning import HIDDEN, Partition, idle_overrides
from agent.plugins.vgpu.settings import VgpuSettings


def device_of(
    partition: Partition, unhealthy_reason: str, obstacle: str, surplus: Set[str]
) -> Device:
    """Describe one GPU.

    An `obstacle` keeps new pods off it and, unlike an `ailment`, costs its holders nothing.
    `surplus` are the tickets of legacy mode that no slice is left for.
    """
    gpu, ids, reason = partition.gpu, partition.ids, partition.left_out
    withheld: tuple[str, ...] = ()
    if partition.left_out:
        unhealthy_reason = ""  # its faults are no concern of Kubernetes
    elif obstacle:
        ids, withheld, reason = (), ids, obstacle
    elif surplus and (withheld := tuple(i for i in ids if i in surplus)):
        ids = tuple(i for i in ids if i not in surplus)
        reason = f"{len(withheld)} of its slices are in use under the IDs of a withdrawn GPU"
    return Device(
        name=gpu.uuid,
        resource=partition.resource,
        ids=ids,
        withheld=withheld,
        healthy=not unhealthy_reason,
        reason=unhealthy_reason or reason,
        terms="left out" if partition.left_out else str(partition.partitioning),
        numa_nodes=() if gpu.numa_node is None else (gpu.numa_node,),
        description=f"{gpu.model}, {gpu.memory_mib} MiB, {gpu.pci_address}",
        aliases=(gpu.pci_address,),
    )


def advice(settings: VgpuSettings, partitions: Sequence[Partition], host: Host) -> Iterator[str]:
    """Say what an operator should know about the settings, given these GPUs."""
    served = [partition for partition in partitions if partition.ids]
    if host.limits_problem:
        yield f"no GPU is served: {host.limits_problem}"
    elif host.limits_warning:
        yield host.limits_warning
    if not settings.limit_library and any(partition.partitioning.split > 1 for partition in served):
        yield (
            "slices only time-share: any container can take all of a GPU's memory; "
            "set plugins.vgpu.limitLibrary to limit them"
        )
    for partition in partitions:
        if partition.left_out and partition.left_out != HIDDEN:
            yield f"{partition.gpu.uuid} is left out: {partition.left_out}"
    yield from idle_overrides(settings, [partition.gpu for partition in partitions])
    if deaf := [partition.gpu.uuid for partition in served if not partition.gpu.reports_events]:
        yield f"no XID events from {', '.join(deaf)}; only probes can find a fault there"
    if settings.device_list_strategy == "cdi" and (
        unnamed := [
            partition.gpu.uuid for partition in served if partition.gpu.uuid not in host.cdi_specs
        ]
    ):
        yield (
            f"no CDI spec of kind {CDI_KIND} names {', '.join(unnamed)}, so containers cannot "
            "start there; run `nvidia-ctk cdi generate --output /var/run/cdi/nvidia.yaml`"
        )

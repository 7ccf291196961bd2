"""Puts what is known of the GPUs into the words of the device model. Pure."""

from collections.abc import Iterator, Sequence, Set

from agent.core.devices import Device
from agent.plugins.vgpu.answers import CDI_KIND
from agent.plugins.vgpu.host import Host
from agent.plugins.vgpu.settings import VgpuSettings
from agent.plugins.vgpu.slicing import HIDDEN, Cut, idle_overrides


def device_of(cut: Cut, ailment: str, obstacle: str, surplus: Set[str]) -> Device:
    """Describe one GPU.

    An `obstacle` keeps new pods off it and, unlike an `ailment`, costs its holders nothing.
    `surplus` are the tickets of legacy mode that no slice is left for.
    """
    gpu, ids, reason = cut.gpu, cut.ids, cut.left_out
    withheld: tuple[str, ...] = ()
    if cut.left_out:
        ailment = ""  # its faults are no concern of Kubernetes
    elif obstacle:
        ids, withheld, reason = (), ids, obstacle
    elif surplus and (withheld := tuple(i for i in ids if i in surplus)):
        ids = tuple(i for i in ids if i not in surplus)
        reason = f"{len(withheld)} of its slices are in use under the IDs of a withdrawn GPU"
    return Device(
        name=gpu.uuid,
        resource=cut.resource,
        ids=ids,
        withheld=withheld,
        healthy=not ailment,
        reason=ailment or reason,
        terms="left out" if cut.left_out else str(cut.terms),
        numa_nodes=() if gpu.numa_node is None else (gpu.numa_node,),
        description=f"{gpu.model}, {gpu.memory_mib} MiB, {gpu.pci_address}",
        aliases=(gpu.pci_address,),
    )


def advice(settings: VgpuSettings, cuts: Sequence[Cut], host: Host) -> Iterator[str]:
    """Say what an operator should know about the settings, given these GPUs."""
    served = [cut for cut in cuts if cut.ids]
    if host.limits_problem:
        yield f"no GPU is served: {host.limits_problem}"
    elif host.limits_warning:
        yield host.limits_warning
    if not settings.limit_library and any(cut.terms.split > 1 for cut in served):
        yield (
            "slices only time-share: any container can take all of a GPU's memory; "
            "set plugins.vgpu.limitLibrary to limit them"
        )
    for cut in cuts:
        if cut.left_out and cut.left_out != HIDDEN:
            yield f"{cut.gpu.uuid} is left out: {cut.left_out}"
    yield from idle_overrides(settings, [cut.gpu for cut in cuts])
    if deaf := [cut.gpu.uuid for cut in served if not cut.gpu.reports_events]:
        yield f"no XID events from {', '.join(deaf)}; only probes can find a fault there"
    if settings.device_list_strategy == "cdi" and (
        unnamed := [cut.gpu.uuid for cut in served if cut.gpu.uuid not in host.cdi_specs]
    ):
        yield (
            f"no CDI spec of kind {CDI_KIND} names {', '.join(unnamed)}, so containers cannot "
            "start there; run `nvidia-ctk cdi generate --output /var/run/cdi/nvidia.yaml`"
        )

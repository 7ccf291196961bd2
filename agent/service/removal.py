"""Takes the service off the host. Configuration and state stay: running pods mount some of it."""

import asyncio
import contextlib
from collections import Counter

from agent.config import Config
from agent.errors import AgentError
from agent.service import unit
from agent.service.steps import Step
from agent.service.systemctl import systemctl
from agent.status.control import fetch_status
from agent.status.text import name_holder


def plan_uninstall() -> list[Step]:
    if not (text := unit.installed_unit()):
        return []
    return [
        *unit.keep_if_foreign(text),
        Step(f"stop and disable {unit.NAME}", lambda: systemctl("disable", "--now", unit.NAME)),
        Step(f"remove {unit.FILE}", _remove_unit),
    ]


def describe_holders(config: Config) -> list[str]:
    """Say who holds devices: as the agent knows it, or else as kubelet last wrote it down."""
    held: Counter[tuple[str, str]] = Counter()
    try:
        for resource in fetch_status(config.runtime_dir).resources:
            for holder in (holder for device in resource.devices for holder in device.holders):
                held[name_holder(holder), resource.name] += holder.count
    except AgentError:
        held = asyncio.run(_held_by_checkpoint(config))
    return [f"{who}: {count} {resource}" for (who, resource), count in sorted(held.items())]


async def _held_by_checkpoint(config: Config) -> Counter[tuple[str, str]]:
    from agent.kubelet.checkpoint import Checkpoint
    from agent.kubelet.pod_resources import PodResources
    from agent.service.ownership import our_allocations

    allocations, listing = None, None
    with contextlib.suppress(AgentError):
        allocations = await Checkpoint(config.kubelet.device_plugin_dir).read()
        listing = await PodResources(config.kubelet.pod_resources_socket).list()
    held: Counter[tuple[str, str]] = Counter()
    for allocation in await our_allocations(allocations or (), config):
        # The checkpoint keeps pods that have ended, so kubelet's own list decides if there is one.
        pod = listing and listing.holders.get((allocation.resource, allocation.ids[0]))
        if pod or not listing:
            name = "/".join(pod) if pod else f"pod {allocation.pod_uid}"
            held[f"{name} ({allocation.container})", allocation.resource] += len(allocation.ids)
    return held


def _remove_unit() -> None:
    unit.FILE.unlink(missing_ok=True)  # if it was a link, `disable` has removed it
    unit.PREVIOUS_FILE.unlink(missing_ok=True)
    systemctl("daemon-reload")
    with contextlib.suppress(AgentError):  # it fails unless the unit had failed
        systemctl("reset-failed", unit.NAME)

"""Takes off the Nodes what the controllers have put there."""

from collections.abc import Callable

from agent.cluster import identity
from agent.cluster.client import connect
from agent.config import Config
from agent.controllers.node_report import unpublish as node_report
from agent.controllers.node_resource import unpublish as node_resource


async def unpublish(
    config: Config,
    say: Callable[[str], None],
    *,
    report: bool,
    resources: bool,
    force: bool = False,
) -> None:
    """Clear what `nodeReport` and `nodeResource` publish, as asked. Raises `ApiError`."""
    async with connect(config.kubeconfig) as client:
        node = await identity.node_name(config.node_name, client)
        if report:
            removed = await node_report.unpublish(client, node)
            say(f"Node {node}: removed {', '.join(removed) or 'no label and no condition'}")
        if not resources:
            return
        settings = config.controllers.node_resource
        removals = await node_resource.unpublish(client, settings, node, force=force)
    if not removals:
        say("no Node has node resources to remove")
    for removal in removals:
        if removal.removed:
            say(f"Node {removal.node}: removed {', '.join(removal.removed)}")
        for name, amount in removal.kept.items():
            say(
                f"Node {removal.node}: kept {amount} of {name}, which pods still request; "
                "run `device-agent unpublish` again when they have ended"
            )

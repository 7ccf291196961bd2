"""Takes off the Nodes what the controllers have put there."""

from collections.abc import Iterator, Sequence

from agent.cluster import identity
from agent.cluster.client import connect
from agent.config import Config
from agent.controllers.node_report import unpublish as node_report
from agent.controllers.node_resource import unpublish as node_resource
from agent.status.control import NotRunningError, fetch_status


def running_components(config: Config) -> set[str]:
    """The parts of the running agent, which would publish again. Empty if none runs."""
    try:
        return {component.name for component in fetch_status(config.runtime_dir).parts}
    except NotRunningError:
        return set()


async def unpublish(
    config: Config, *, report: bool, resources: bool, force: bool = False
) -> list[str]:
    """Clear what `nodeReport` and `nodeResource` publish, as asked, and say what there was.

    Raises `ApiError`, and is safe to repeat.
    """
    lines = []
    async with connect(config.kubeconfig) as client:
        node = await identity.node_name(config.node_name, client)
        if report and (removed := await node_report.unpublish(client, node)):
            lines.append(f"Node {node}: removed {', '.join(removed)}")
        if resources:
            settings = config.controllers.node_resource
            lines += _describe(await node_resource.unpublish(client, settings, node, force=force))
    return lines


def _describe(removals: Sequence[node_resource.Removal]) -> Iterator[str]:
    for removal in removals:
        if removal.removed:
            yield f"Node {removal.node}: removed {', '.join(removal.removed)}"
        for name, amount in removal.kept.items():
            yield (
                f"Node {removal.node}: kept {amount} of {name}, which pods still request; "
                "run this again when they have ended"
            )

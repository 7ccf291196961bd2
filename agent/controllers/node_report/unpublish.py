"""Takes back what `node_report` has put on a Node. Allocatable is kubelet's to put right."""

import msgspec

from agent.cluster.client import Client, Patch
from agent.cluster.errors import NotFoundError
from agent.cluster.kinds import NODES, Json
from agent.cluster.records import Node
from agent.controllers.node_report.plan import CONDITION, label_changes, own_labels
from agent.controllers.node_report.settings import NodeReportSettings


async def unpublish(client: Client, node_name: str) -> list[str]:
    """Remove our labels and our condition, and say what there was. Raises `ApiError`."""
    try:
        node = msgspec.convert(await client.get(NODES, node_name), Node)
    except NotFoundError:
        return []
    labels = own_labels(node)
    removed = [f"label {key}" for key in sorted(labels)]
    patch: Json = {"metadata": {"uid": node.metadata.uid, **label_changes(node, {}, labels)}}
    if any(condition.type == CONDITION for condition in node.status.conditions):
        removed.append(f"condition {CONDITION}")
        patch["status"] = {"conditions": [{"type": CONDITION, "$patch": "delete"}]}
    if removed:
        await client.patch(NODES, node_name, patch, subresource="status", style=Patch.STRATEGIC)
    return removed


async def clean_up(
    client: Client, _settings: NodeReportSettings, node_name: str, *, force: bool
) -> list[str]:
    removed = await unpublish(client, node_name)
    return [f"Node {node_name}: removed {', '.join(removed)}"] if removed else []

"""Lists the Nodes in pages, and keeps of each only what the agent and kubelet say of devices."""

from collections.abc import AsyncIterator
from datetime import datetime

import msgspec

from agent.cluster.client import Client
from agent.cluster.kinds import NODES
from agent.cluster.records import Record
from agent.cluster.summary import ANNOTATION

PAGE_SIZE = 500


class _Annotations(Record, frozen=True):
    summary: str = msgspec.field(default="", name=ANNOTATION)


class _Metadata(Record, frozen=True):
    name: str
    annotations: _Annotations = _Annotations()


class Condition(Record, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    last_heartbeat_time: datetime | None = None


class _Status(Record, frozen=True):
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class FleetNode(Record, frozen=True):
    metadata: _Metadata
    status: _Status = _Status()

    def condition(self, name: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == name), None)


async def list_nodes(client: Client, selector: str) -> AsyncIterator[FleetNode]:
    decode = msgspec.json.Decoder(FleetNode).decode
    async for page in client.pages(
        NODES, query={"labelSelector": selector, "limit": str(PAGE_SIZE)}
    ):
        for raw in page.items or ():
            yield decode(raw)

"""The annotation in which an agent sums up its devices on its Node, for kubectl and `fleet`.

Agents and commands of different releases meet here, so fields are only ever added.
"""

import msgspec

from agent.cluster.records import Record

ANNOTATION = "device-agent/summary"
CONDITION = "DevicesHealthy"
# The reasons for which it can be Unknown.
STOPPED, STARTING = "AgentStopped", "HardwareNotSeenYet"
# Each write of a Node goes to every watcher in the cluster. node-problem-detector beats as slowly.
HEARTBEAT_SECONDS = 300
MAX_BYTES = 4096


class Why(Record, frozen=True):
    """Why some or all of one device is not on offer."""

    device: str
    state: str
    """Unhealthy, cordoned, draining or withheld."""
    reason: str = ""


class ResourceSummary(Record, frozen=True, omit_defaults=True):
    """Counts are of IDs."""

    name: str
    total: int = 0
    held: int = 0
    free: int = 0
    unhealthy: int = 0
    cordoned: int = 0
    listed: int = 0
    """How many kubelet was last told are Healthy, which is what it should report as allocatable."""
    why: tuple[Why, ...] = ()


class Summary(Record, frozen=True, omit_defaults=True):
    version: str
    resources: tuple[ResourceSummary, ...] = ()
    problems: tuple[str, ...] = ()
    """Of the agent as a whole, such as a refused configuration."""
    shortened: bool = False
    """Something was left out to keep within `MAX_BYTES`. `status` on the node has all of it."""


def read_summary(text: str) -> Summary | None:
    """Anybody who may edit the Node can write the annotation, so it may be anything."""
    try:
        return msgspec.json.decode(text, type=Summary)
    except (ValueError, RecursionError):
        return None

"""What the operator keeps of its objects, their DaemonSets and their pods."""

from agent.cluster.kinds import DAEMON_SETS, Json
from agent.cluster.records import Meta, ObjectMeta, Owner, Record


class Reference(Record, frozen=True):
    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""
    resource_version: str = ""


class PluginStatus(Record, frozen=True):
    controlled_daemon_set: Reference | None = None
    desired_number_scheduled: int = 0
    number_ready: int = 0
    node_names: tuple[str, ...] = ()


class PluginObject(Record, frozen=True):
    """One custom resource. Its spec stays JSON, so that an invalid one can still be explained."""

    metadata: ObjectMeta
    spec: Json = {}
    status: PluginStatus = PluginStatus()


class DaemonSetStatus(Record, frozen=True):
    desired_number_scheduled: int = 0
    number_ready: int = 0


class _Writer(Record, frozen=True):
    manager: str = ""


class DaemonSetMeta(ObjectMeta, frozen=True):
    managed_fields: tuple[_Writer, ...] = ()


class DaemonSet(Record, frozen=True):
    metadata: DaemonSetMeta
    spec: Json
    status: DaemonSetStatus = DaemonSetStatus()


class _PodMeta(Meta, frozen=True):
    owner_references: tuple[Owner, ...] = ()


class _PodSpec(Record, frozen=True):
    node_name: str = ""


class PluginPod(Record, frozen=True):
    metadata: _PodMeta
    spec: _PodSpec = _PodSpec()


class Placement(Record, frozen=True):
    """All that matters of a pod. Its other changes wake nobody."""

    daemon_set_uid: str
    node: str


def placement(pod: PluginPod) -> Placement:
    owners = pod.metadata.owner_references
    uids = [owner.uid for owner in owners if owner.controller and owner.kind == DAEMON_SETS.name]
    return Placement(uids[0] if uids else "", pod.spec.node_name)


class NodeName(Record, frozen=True):
    metadata: Meta


def name_only(node: NodeName) -> str:
    return node.metadata.name

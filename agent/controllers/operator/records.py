"""What the operator keeps of its objects, their DaemonSets and their pods."""

from msgspec import field

from agent.cluster.kinds import DAEMON_SETS, Json
from agent.cluster.records import Meta, ObjectMeta, Owner, Record

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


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


class _Fields(Record, frozen=True):
    spec: Json = field(default={}, name="f:spec")


class _Writer(Record, frozen=True):
    fields_v1: _Fields = _Fields()


class PluginMeta(ObjectMeta, frozen=True):
    managed_fields: tuple[_Writer, ...] = ()


class PluginObject(Record, frozen=True):
    """One custom resource. Its spec stays JSON, so that an invalid one can still be explained."""

    metadata: PluginMeta
    spec: Json = {}
    status: PluginStatus = PluginStatus()

    @property
    def chosen_spec(self) -> Json:
        """The spec without the images that a defaulting webhook has filled in.

        The API server notes who wrote each field before it calls any webhook, so those belong to
        nobody. An object that has lost these notes is taken as it stands.
        """
        writers = self.metadata.managed_fields
        written = {name for writer in writers for name in writer.fields_v1.spec}
        # A client-side `kubectl apply` does not send a value that the object has already.
        applied = self.metadata.annotations.get(_LAST_APPLIED, "")
        return {
            key: value
            for key, value in self.spec.items()
            if key not in ("image", "initImage")
            or not str(value).startswith("intel/")
            or not writers
            or f"f:{key}" in written
            or f'"{key}":' in applied
        }


class DaemonSetStatus(Record, frozen=True):
    desired_number_scheduled: int = 0
    number_ready: int = 0


class _Manager(Record, frozen=True):
    manager: str = ""


class DaemonSetMeta(ObjectMeta, frozen=True):
    managed_fields: tuple[_Manager, ...] = ()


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

"""What volumes need from the cluster. On a node, kubelet's own credentials have all of it."""

from msgspec.structs import replace

from agent.cluster.kinds import CSI_DRIVERS, NODES, PODS, Json
from agent.cluster.runtime.manifests import (
    WATCH,
    Requirements,
    Rule,
    event_rule,
    header,
    lease_rules,
)
from agent.controllers.volumes.orders import ORDERS
from agent.controllers.volumes.records import CAPACITIES, CLAIMS, CLASSES, LEASE, NAMESPACE, VOLUMES
from agent.controllers.volumes.settings import VolumesSettings
from agent.devices.volumes import DRIVER

ROLE = "device-agent-volumes"
POLICY = "device-agent-volume-orders"
_ADMISSION = "admissionregistration.k8s.io/v1"


def node_requirements() -> Requirements:
    # The report travels in a patch of the status, so the Node's spec stays out of our reach.
    report = Rule(NODES, ("patch",), subresource="status")
    return Requirements(rules=(Rule(NODES, WATCH), Rule(PODS, WATCH), report), objects=(_driver(),))


def requirements(_settings: VolumesSettings) -> Requirements:
    rules = (
        *(Rule(kind, WATCH) for kind in (NODES, PODS, CLASSES, CLAIMS, VOLUMES)),
        Rule(NODES, ("patch",)),
        Rule(CLAIMS, ("patch",)),
        Rule(VOLUMES, ("get", "create", "patch", "delete")),
        Rule(CAPACITIES, (*WATCH, "create", "patch", "delete"), namespace=NAMESPACE),
        event_rule(namespace=""),
        *lease_rules(NAMESPACE, LEASE),
    )
    # Nodes print manifests too, and theirs would replace a role of the usual name.
    own = tuple(replace(rule, role=ROLE) for rule in rules)
    return Requirements(rules=own, objects=(_driver(), *_policy()))


def _driver() -> Json:
    spec = {
        "attachRequired": False,
        "podInfoOnMount": True,
        "storageCapacity": True,
        "fsGroupPolicy": "File",
        "volumeLifecycleModes": ["Persistent", "Ephemeral"],
    }
    return _object(CSI_DRIVERS.api_version, CSI_DRIVERS.name, DRIVER, spec)


def _policy() -> list[Json]:
    """An order can destroy data, and anybody who may patch a Node could write one."""

    def orders_of(node: str) -> str:
        return f"{node}.metadata.?annotations[?'{ORDERS}'].orValue('')"

    new, old = orders_of("object"), orders_of("oldObject")
    nodes = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["nodes", "nodes/status"],
        "operations": ["CREATE", "UPDATE"],
    }
    sets_orders = f"{new} != '' && (oldObject == null || {new} != {old})"
    may_delete = "authorizer.group('').resource('persistentvolumes').check('delete').allowed()"
    message = f"only those who may delete PersistentVolumes may set {ORDERS}"
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [nodes]},
        "matchConditions": [{"name": "sets-orders", "expression": sets_orders}],
        "validations": [{"expression": may_delete, "message": message, "reason": "Forbidden"}],
    }
    binding = {"policyName": POLICY, "validationActions": ["Deny"]}
    return [
        _object(_ADMISSION, "ValidatingAdmissionPolicy", POLICY, policy),
        _object(_ADMISSION, "ValidatingAdmissionPolicyBinding", POLICY, binding),
    ]


def _object(api_version: str, kind: str, name: str, spec: Json) -> Json:
    return {**header(api_version, kind, name), "spec": spec}

"""Decide whether a DaemonSet differs from a fresh one, and how to set it right. Pure.

Server-side apply cannot do this job: it keeps whatever another manager has added, be it a volume
from Intel's operator or an argument from a hand edit. So the whole spec is compared, without the
server's defaults, and replaced as a whole. The selector, which cannot change, and other people's
labels and annotations stay as they are.
"""

from typing import Any

from agent.cluster.kinds import Json

_CONTAINER_DEFAULTS: Json = {
    "resources": {},
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
}
# What the server fills in or leaves out, by the name of the field that holds it.
_DEFAULTS: dict[str, Json] = {
    "spec": {
        "revisionHistoryLimit": 10,
        "dnsPolicy": "ClusterFirst",
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "serviceAccount": "default",
        "serviceAccountName": "default",
        "terminationGracePeriodSeconds": 30,
    },
    "containers": _CONTAINER_DEFAULTS,
    "initContainers": _CONTAINER_DEFAULTS,
    "env": {"value": ""},
    "fieldRef": {"apiVersion": "v1"},
    "hostPath": {"type": ""},
    "configMap": {"defaultMode": 0o644},
}
# Intel's operator lists these in the order of its edits. That is no reason to restart a plugin.
_UNORDERED = ("volumes", "volumeMounts", "env")


def correction(wanted: Json, labels: dict[str, str], spec: Json) -> list[Json]:
    """The JSON Patch for a DaemonSet with these labels and this spec; empty if it is right."""
    patch = []
    wanted_labels = labels | wanted["metadata"]["labels"]
    if wanted_labels != labels:
        patch.append({"op": "add", "path": "/metadata/labels", "value": wanted_labels})
    wanted_spec = _keeping_what_is_not_ours(wanted["spec"], spec)
    if _essence("spec", wanted_spec) != _essence("spec", spec):
        patch.append({"op": "replace", "path": "/spec", "value": wanted_spec})
    return patch


def _keeping_what_is_not_ours(wanted: Json, live: Json) -> Json:
    selector, metadata = live["selector"], live["template"]["metadata"]
    selected = {*selector.get("matchLabels", ())}
    selected |= {expression["key"] for expression in selector.get("matchExpressions", ())}
    ours = {k: v for k, v in wanted["template"]["metadata"]["labels"].items() if k not in selected}
    template = {
        "metadata": metadata | {"labels": metadata.get("labels", {}) | ours},
        "spec": wanted["template"]["spec"],
    }
    return wanted | {"selector": selector, "template": template}


def _essence(field: str, value: Any) -> Any:
    if isinstance(value, list):
        items = [_essence(field, item) for item in value]
        return sorted(items, key=lambda item: item["name"]) if field in _UNORDERED else items
    if isinstance(value, dict):
        defaults = _DEFAULTS.get(field, {})
        return {
            name: _essence(name, item)
            for name, item in value.items()
            if name not in defaults or defaults[name] != item
        }
    return value

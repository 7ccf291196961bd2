"""Which changes to a Node's labels its pods can bear. Pure.

A starting kubelet checks each pod's node selector and required affinity again, and fails the pod
if the Node no longer matches.
"""

import operator
from collections.abc import Collection, Mapping

from agent.cluster.records import Pod, Requirement


def dependants(
    pods: Collection[Pod], labels: Mapping[str, str], changes: Mapping[str, str | None]
) -> dict[str, str]:
    """For each change that must wait, name a pod that it would fail. None removes a label."""
    matching = [pod for pod in pods if not pod.ended and _matches(pod, labels)]
    waiting = {}
    for key, value in sorted(changes.items()):
        changed = {k: v for k, v in {**labels, key: value}.items() if v is not None}
        if victim := next((pod for pod in matching if not _matches(pod, changed)), None):
            waiting[key] = victim.metadata.key
        else:
            labels = changed
    return waiting


def _matches(pod: Pod, labels: Mapping[str, str]) -> bool:
    terms = pod.spec.affinity.node_affinity.required.node_selector_terms
    return pod.spec.node_selector.items() <= labels.items() and (
        not terms or any(all(_holds(r, labels) for r in term.match_expressions) for term in terms)
    )


def _holds(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator:
        case "In" | "NotIn":
            return (value in requirement.values) == (requirement.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (requirement.operator == "Exists")
    compare = operator.gt if requirement.operator == "Gt" else operator.lt
    try:
        return bool(compare(int(value or ""), int(requirement.values[0])))
    except (ValueError, IndexError):
        return False

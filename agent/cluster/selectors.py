"""Which changes to a Node's labels its pods can bear. Pure.

A starting kubelet checks each pod's node selector and required affinity again, and fails the pod
if the Node no longer matches.
"""

import operator
from collections.abc import Iterable, Mapping

from agent.cluster.records import NodeSelectorTerm, Pod, Requirement

Selection = tuple[tuple[Requirement, ...], ...]
"""What a pod asks of its Node's labels: all the requirements of any one entry."""


def selection_of(pod: Pod) -> Selection:
    spec = pod.spec
    always = tuple(Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
    terms = spec.affinity.node_affinity.required.node_selector_terms or (NodeSelectorTerm(),)
    return tuple(
        always + term.match_expressions
        for term in terms
        if all(_holds(each, {"metadata.name": spec.node_name}) for each in term.match_fields)
    )


def selections(pods: Iterable[Pod]) -> dict[str, Selection]:
    """Those of the pods that have not ended, by `namespace/name`."""
    return {pod.metadata.key: selection_of(pod) for pod in pods if not pod.ended}


def dependants(
    pods: Mapping[str, Selection], labels: Mapping[str, str], changes: Mapping[str, str | None]
) -> dict[str, str]:
    """For each change that must wait, name a pod that it would fail. None removes a label."""
    matching = [pod for pod, selection in pods.items() if _matches(selection, labels)]
    waiting = {}
    for key, value in sorted(changes.items()):
        changed = {k: v for k, v in {**labels, key: value}.items() if v is not None}
        if victim := next((pod for pod in matching if not _matches(pods[pod], changed)), None):
            waiting[key] = victim
        else:
            labels = changed
    return waiting


def _matches(selection: Selection, labels: Mapping[str, str]) -> bool:
    return any(all(_holds(each, labels) for each in entry) for entry in selection)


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

"""Decide, for one object name, what to delete, create, correct and report. Pure.

Children are found by their owner's UID and never by name: a DaemonSet with an older, generated
name is adopted, and somebody else's is left alone even if it has the name that we want.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from agent.cluster.client import FIELD_MANAGER
from agent.cluster.kinds import DAEMON_SETS, Json
from agent.controllers.operator import daemon_set, drift
from agent.controllers.operator.model import AnyKind, InvalidSpecError, Spec
from agent.controllers.operator.records import DaemonSet, PluginObject, PluginStatus, Reference
from agent.controllers.operator.settings import OperatorSettings

NODES_NAMED = 5


class Notice(Struct, frozen=True):
    """Something that the object's author should know: a Warning Event, and a line in `status`."""

    reason: str
    message: str
    harmless: bool = False
    """The object works, and may stay like this for good."""


class Plan(Struct, kw_only=True):
    child: DaemonSet | None = None
    redundant: list[DaemonSet] = []
    create: Json | None = None
    patch: list[Json] = []
    notices: list[Notice] = []


def owner_name(kind: AnyKind, candidate: DaemonSet) -> str | None:
    """The name of the object of this kind that controls the DaemonSet, if one does."""
    owner = candidate.metadata.controller
    ours = owner and (owner.api_version, owner.kind) == (kind.api.api_version, kind.api.name)
    return owner.name if owner and ours else None


def leftovers(
    kind: AnyKind, name: str, uid: str | None, daemon_sets: Iterable[DaemonSet]
) -> list[DaemonSet]:
    """The DaemonSets of deleted objects named `name`. `uid` is that of today's, if there is one."""
    return [
        each
        for each in daemon_sets
        if owner_name(kind, each) == name
        and not _is_controlled_by(uid, each)
        and not each.metadata.deletion_timestamp
    ]


def plan(
    kind: AnyKind,
    wish: PluginObject,
    daemon_sets: Collection[DaemonSet],
    settings: OperatorSettings,
) -> Plan:
    name = kind.daemon_set_name(wish.metadata.name)
    children = sorted(
        (
            each
            for each in daemon_sets
            if _is_controlled_by(wish.metadata.uid, each) and not each.metadata.deletion_timestamp
        ),
        key=lambda each: (
            each.metadata.name != name,
            each.metadata.creation_timestamp,
            each.metadata.name,
        ),
    )
    result = Plan(child=children[0] if children else None, redundant=children[1:])
    try:
        spec = kind.read(wish.chosen_spec)
    except InvalidSpecError as error:
        result.notices.append(Notice("InvalidSpec", str(error)))
        return result
    result.notices += [
        Notice("FlagIgnored", text, harmless=True) for text in daemon_set.ignored_flags(kind, spec)
    ]
    wanted = daemon_set.build(kind, wish.metadata, spec, settings.image_pull_secret)
    namesake = next((each for each in daemon_sets if each.metadata.name == name), None)
    if result.child:
        if not _is_right_as_inherited(kind, wish, spec, result.child, settings):
            result.patch = drift.correction(wanted, result.child.metadata.labels, result.child.spec)
    elif elsewhere := child_elsewhere(wish, settings.namespace):
        result.notices.append(_elsewhere(elsewhere))
    elif namesake is None:
        result.create = wanted
    elif owner_name(kind, namesake) != wish.metadata.name:  # If it is ours, it is on its way out.
        result.notices.append(_name_taken(namesake))
    return result


def child_elsewhere(wish: PluginObject, namespace: str) -> Reference | None:
    """A child that we cannot see. Making a second would put two plugins on each node."""
    reference = wish.status.controlled_daemon_set
    return reference if reference and reference.namespace not in ("", namespace) else None


def status_of(wish: PluginObject, child: DaemonSet | None, nodes: Iterable[str]) -> PluginStatus:
    if child is None:
        return PluginStatus()
    reference, meta = wish.status.controlled_daemon_set, child.metadata
    # Following the child's resourceVersion would cost a write for each of its changes.
    if reference is None or reference.uid != meta.uid:
        reference = Reference(
            api_version=DAEMON_SETS.api_version,
            kind=DAEMON_SETS.name,
            namespace=meta.namespace,
            name=meta.name,
            uid=meta.uid,
            resource_version=meta.resource_version,
        )
    return PluginStatus(
        controlled_daemon_set=reference,
        desired_number_scheduled=child.status.desired_number_scheduled,
        number_ready=child.status.number_ready,
        node_names=tuple(sorted(nodes)),
    )


def overlaps(nodes: set[str], rivals: Mapping[str, set[str]]) -> list[Notice]:
    """Two plugins for one resource take it from each other at every restart."""
    notices = []
    for rival, theirs in sorted(rivals.items()):
        if shared := sorted(nodes & theirs):
            named = ", ".join(shared[:NODES_NAMED]) + (" and more" if shared[NODES_NAMED:] else "")
            message = f"{rival} serves the same devices on {named}; narrow the nodeSelector"
            notices.append(Notice("NodesOverlap", message))
    return notices


def _is_right_as_inherited(
    kind: AnyKind, wish: PluginObject, spec: Spec, child: DaemonSet, settings: OperatorSettings
) -> bool:
    """Say whether we have never written the child, and Intel's operator would leave it so too."""
    meta = child.metadata
    if not kind.inherited_selector or FIELD_MANAGER in (w.manager for w in meta.managed_fields):
        return False
    theirs = replace(spec, node_selector=kind.inherited_selector | spec.node_selector)
    wanted = daemon_set.build(kind, wish.metadata, theirs, settings.image_pull_secret)
    return not drift.correction(wanted, meta.labels, child.spec)


def _is_controlled_by(uid: str | None, candidate: DaemonSet) -> bool:
    owner = candidate.metadata.controller
    return owner is not None and owner.uid == uid


def _name_taken(namesake: DaemonSet) -> Notice:
    return Notice(
        "NameTaken",
        f"DaemonSet {namesake.metadata.key} exists and is not this object's; "
        "delete it, or give this object another name",
    )


def _elsewhere(child: Reference) -> Notice:
    return Notice(
        "WrongNamespace",
        f"its DaemonSet is {child.namespace}/{child.name}; set controllers.operator.namespace to "
        f"{child.namespace}, or delete this object and create it again to move it",
    )

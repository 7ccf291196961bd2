"""Decides whether a claim may be prepared beside the others. Pure.

The scheduler has done these sums already, but it frees a force-deleted pod's devices while the pod
still runs, and it knows nothing of the device plugin.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from agent.controllers.claims.model import Group, Prepared, Result, User
from agent.devices.claims import ClaimError, ObstacleError
from agent.devices.model import Allocation, Claimable, Inventory
from agent.devices.plugin import Plugin


def group_results(results: Sequence[Result], users: Iterable[User]) -> list[tuple[Result, ...]]:
    """Keep all together, unless a container takes a single request."""
    if not any(user.request for user in users):
        return [tuple(results)]
    by_request: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        by_request[result.request].append(result)
    return [tuple(own) for own in by_request.values()]


def check_containers(claim: Prepared, others: Iterable[Prepared]) -> None:
    """Refuse edits that would overwrite each other in a container, losing a device or limit."""
    limited = any(group.preparation and group.preparation.alone for group in claim.groups)
    if limited and claim.groups[1:] and not all(user.by_limit for user in claim.users):
        raise ClaimError(
            f"with limits, a container takes all of claim {claim.ref}; take `request` out of its "
            "resources.claims, or give each container a claim of its own"
        )
    everything = [claim, *others]
    for pod_uid, container in {(user.pod_uid, user.container) for user in claim.users}:
        taken = [
            (each.ref.name, group)
            for each in everything
            for group in each.groups
            if any(
                (user.pod_uid, user.container) == (pod_uid, container) and user.takes(group.results)
                for user in each.users
            )
        ]
        if _clash([group for _, group in taken]):
            names = " and ".join(sorted({name for name, _ in taken}))
            raise ClaimError(
                f"container {container} takes devices from {names} in {len(taken)} parts, whose "
                "variables would overwrite each other; give it one whole claim with all of them"
            )


def _clash(groups: Sequence[Group]) -> bool:
    preparations = [group.preparation for group in groups if group.preparation]
    variables = {pair for each in preparations for pair in each.edits.envs.items()}
    alone = preparations[1:] and any(each.alone for each in preparations)
    return bool(alone) or len(dict(variables)) < len(variables)


def check_room(results: Sequence[Result], others: Iterable[Prepared], inventory: Inventory) -> None:
    claimables = {
        name: device.claimable
        for device in inventory.devices
        if device.claimable
        for name in device.claimable.names.values()
    }
    held = [(other, r.grant) for other in others for r in other.results if not r.grant.watching]
    for name in {result.grant.device for result in results if not result.grant.watching}:
        own = [result.grant for result in results if result.grant.device == name]
        rivals = [(other, grant) for other, grant in held if grant.device == name]
        grants = [*own, *(grant for _, grant in rivals)]
        if rivals and not _fit([grant.amounts for grant in grants], claimables.get(name)):
            names = ", ".join(sorted({str(other.ref) for other, _ in rivals})[:5])
            raise ObstacleError(
                f"{name} has no room beside {names}, as after a pod was deleted by force; "
                "this pod starts when kubelet has stopped that one"
            )


def _fit(amounts: Sequence[Mapping[str, int]], claimable: Claimable | None) -> bool:
    if not all(amounts):
        return False
    if not (claimable and claimable.shareable):
        return True  # it is on its way to other settings, and only the scheduler knows its size
    total: Counter[str] = Counter()
    for each in amounts:
        total.update(each)
    return all(total[name] <= capacity.value for name, capacity in claimable.capacity.items())


def check_other_front_end(
    plugin: Plugin,
    inventory: Inventory,
    claimed: Iterable[Allocation],
    allocations: Collection[Allocation],
) -> None:
    """Refuse a device that a pod holds through the device plugin."""
    names = {share.device for each in claimed for share in plugin.stakes(each)}
    for device in [device for device in inventory.devices if device.names & names]:
        names |= {*device.names, device.parent}
    for holder in allocations:
        for share in plugin.stakes(holder):
            if share.device in names:
                pod = f"{holder.namespace}/{holder.pod}" if holder.pod else holder.pod_uid
                raise ObstacleError(
                    f"pod {pod} holds {share.device} as {holder.resource}, through the device "
                    "plugin; this pod starts when that one has ended"
                )

"""Claims as we keep them. `Stored` is the format of the state file."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from agent.devices.claims import ClaimRef, Grant, Preparation
from agent.devices.model import Allocation, ClaimUse, ContainerEdits


class Result(Struct, frozen=True, kw_only=True):
    """One device of a claim's allocation."""

    request: str
    pool: str
    grant: Grant
    share_id: str = ""


class User(Struct, frozen=True, order=True):
    """A container that takes a claim."""

    pod_uid: str = ""
    pod: str = ""
    container: str = ""
    request: str = ""
    """The one request that it takes. Empty if it takes all."""
    by_limit: bool = False
    """The scheduler has made the claim, out of the container's plain limit."""

    def takes(self, results: Iterable[Result]) -> bool:
        return not self.request or any(result.request == self.request for result in results)


class Allocated(Struct, frozen=True, kw_only=True):
    """What the API server says of a claim, as far as one driver is concerned."""

    ref: ClaimRef
    results: tuple[Result, ...]
    parameters: tuple[dict[str, Any], ...] = ()
    pods: tuple[tuple[str, str], ...] = ()
    """The name and the UID of each pod that it is reserved for."""


class Group(Struct, frozen=True):
    """The results that a container gets together."""

    results: tuple[Result, ...]
    ids: tuple[str, ...]
    """The plugin's ID for each result."""
    preparation: Preparation | None = None


class Prepared(Struct, frozen=True, kw_only=True):
    ref: ClaimRef
    groups: tuple[Group, ...]
    users: tuple[User, ...]
    boot_id: str

    @property
    def results(self) -> list[Result]:
        return [result for group in self.groups for result in group.results]


class Stored(Struct, frozen=True):
    claims: dict[str, Prepared] = {}
    """By UID."""
    in_slices: frozenset[str] = frozenset()
    lost: bool = False
    """An earlier file could not be read, and the running pods' claims are not in this one yet."""


def allocations_of(
    driver: str, ref: ClaimRef, groups: Sequence[Group], users: Iterable[User]
) -> Iterator[Allocation]:
    """One for each container and group. A group that no known container takes is held too."""
    for group in groups:
        amounts: dict[str, dict[str, int]] = {}
        for device_id, result in zip(group.ids, group.results, strict=True):
            if not result.grant.watching:
                own = amounts.setdefault(device_id, {})
                own |= {name: own.get(name, 0) + n for name, n in result.grant.amounts.items()}
        if not amounts:
            continue
        shared = {device_id: own for device_id, own in amounts.items() if own}
        use = ClaimUse(uid=ref.uid, name=ref.name, prepared=bool(group.preparation), amounts=shared)
        takers = {(u.pod_uid, u.pod, u.container) for u in users if u.takes(group.results)}
        for pod_uid, pod, container in sorted(takers) or [("", "", "")]:
            yield Allocation(
                pod_uid=pod_uid,
                container=container,
                resource=driver,
                ids=tuple(amounts),
                answer=group.preparation.edits if group.preparation else ContainerEdits(),
                namespace=ref.namespace,
                pod=pod,
                claim=use,
            )

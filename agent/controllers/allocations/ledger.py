"""Decides which of the checkpoint's entries belong to live pods. No I/O, and no clock of its own.

The checkpoint says who got what, and keeps saying so long after a pod has ended. An allocation
ends only on evidence:

- its entry is gone, or its pod is seen to finish or be deleted;
- kubelet has since given one of its IDs to another pod;
- its pod is in neither PodResources nor a pod list, both begun after the entry was first seen.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from agent.devices.model import Allocation
from agent.kubelet.pod_resources import PodListing, PodName

_STATIC_UID = re.compile("[0-9a-f]{32}")  # a hash of the manifest, where others are UUIDs


class KnownPod(Struct, frozen=True):
    name: PodName
    finished: bool
    terminating: bool = False


@dataclass
class _Holder:
    """One pod of the checkpoint."""

    seen_at: float
    entries: list[Allocation] = field(default_factory=list)
    name: PodName | None = None
    name_is_sure: bool = False
    """The API server gave the name. PodResources has no UIDs, so its names are matched by ID."""
    gone: bool = False
    """Its pod has finished or been deleted. A static pod may come back, under the same UID."""
    superseded: bool = False
    """One of its IDs has gone to another pod."""
    unlisted: bool = False
    """The last PodResources listing that could have shown its IDs did not."""
    leaving: bool = False
    """The API server is deleting its pod, or no longer has it. Its containers may still run."""

    @property
    def ended(self) -> bool:
        return self.gone or self.superseded

    @property
    def keys(self) -> set[tuple[str, str]]:
        return {(entry.resource, i) for entry in self.entries for i in entry.ids}

    def is_in(self, listing: PodListing) -> bool:
        return self.name in listing.pods or bool(listing.holders.keys() & self.keys)


class Ledger:
    def __init__(self) -> None:
        self._holders: dict[str, _Holder] = {}
        self.was_filled = False

    def allocations(self) -> tuple[Allocation, ...]:
        return tuple(
            replace(entry, namespace=holder.name[0], pod=holder.name[1]) if holder.name else entry
            for holder in self._live().values()
            for entry in holder.entries
        )

    def is_empty(self) -> bool:
        return not self._holders

    def ended(self) -> set[str]:
        """The UIDs that the checkpoint still names although they hold nothing."""
        return {uid for uid, holder in self._holders.items() if holder.ended}

    def leaving(self) -> frozenset[str]:
        live = (uid for uid, holder in self._live().items() if holder.leaving)
        return frozenset(uid for uid in live if not _STATIC_UID.fullmatch(uid))

    def gone_for_good(self) -> frozenset[str]:
        """Those of the ended UIDs that can never return, as a static pod's may."""
        gone = (uid for uid, holder in self._holders.items() if holder.gone)
        return frozenset(uid for uid in gone if not _STATIC_UID.fullmatch(uid))

    def is_readmitted(self, listing: PodListing | None) -> bool:
        """Say whether a kubelet that has just started has taken our holders back.

        Those from the API server all come at once. Static pods come sooner, and prove nothing.
        """
        awaited = [h for uid, h in self._live().items() if not _STATIC_UID.fullmatch(uid)]
        if not awaited or listing is None:
            return not awaited
        return any(holder.is_in(listing) for holder in awaited)

    def are_all_readmitted(self, listing: PodListing) -> bool:
        leaving = self.leaving()
        return all(uid in leaving or holder.is_in(listing) for uid, holder in self._live().items())

    def unlisted(self) -> set[str]:
        """The UIDs that count as live although PodResources does not show their IDs."""
        return {uid for uid, holder in self._live().items() if holder.unlisted}

    def read_checkpoint(self, entries: Iterable[Allocation], now: float) -> None:
        self.was_filled = True
        by_pod: dict[str, list[Allocation]] = {}
        for entry in entries:
            by_pod.setdefault(entry.pod_uid, []).append(entry)
        known, self._holders = self._holders, {}
        for uid, own in by_pod.items():
            holder = known.get(uid)
            if holder is None or (holder.ended and holder.entries != own):
                holder = _Holder(now)
            holder.entries, self._holders[uid] = own, holder
        newest = {
            key: holder.seen_at
            for holder in sorted(self._live().values(), key=lambda holder: holder.seen_at)
            for key in holder.keys
        }
        for holder in self._live().values():
            holder.superseded = any(newest[key] > holder.seen_at for key in holder.keys)

    def read_pod_resources(self, listing: PodListing, began: float) -> None:
        for holder in self._live().values():
            if holder.seen_at > began:
                continue  # the listing may show the IDs' former holder
            names = {listing.holders[key] for key in holder.keys if key in listing.holders}
            if holder.name_is_sure:
                holder.superseded = bool(names - {holder.name})
            elif len(names) == 1:
                (holder.name,) = names
            holder.unlisted = not names

    def read_pods(self, pods: Mapping[str, KnownPod], listed_at: float | None) -> float | None:
        """Take in the node's pods by UID, and the time at which their last full list began.

        If only a newer list can show whether a pod has gone, return the time it must begin after.
        """
        unsettled = []
        for uid, holder in self._holders.items():
            missed = listed_at is not None and listed_at > holder.seen_at
            holder.leaving = pods[uid].terminating if uid in pods else missed
            if uid in pods:
                holder.name, holder.gone = pods[uid].name, pods[uid].finished
                holder.name_is_sure = True
            elif holder.unlisted and missed:
                holder.gone = True
            elif holder.unlisted and not holder.ended:
                unsettled.append(holder.seen_at)
        return max(unsettled, default=None)

    def pod_deleted(self, uid: str) -> None:
        if uid in self._holders:
            self._holders[uid].gone = True

    def _live(self) -> dict[str, _Holder]:
        return {uid: holder for uid, holder in self._holders.items() if not holder.ended}

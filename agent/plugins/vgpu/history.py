"""Remembers the IDs that were listed under other settings, or by another plugin.

Kubelet may pick one just before it hears that it is withdrawn, and a refusal would fail the pod.
Only what was once listed gets in, so this cannot grow without bound.
"""

from collections.abc import Iterable

from agent.core.devices import Holding
from agent.core.offers import Offer
from agent.plugins.vgpu.answers import PLUGIN
from agent.plugins.vgpu.slicing import gpu_named_by, slice_ids
from agent.plugins.vgpu.stakes import record_of

UNKNOWN_SPLIT = 0


class History:
    def __init__(self) -> None:
        self._splits: dict[tuple[str, str], int] = {}  # by resource and UUID
        self._held: dict[tuple[str, str], int] = {}  # by resource and ID

    def note_offers(self, offers: Iterable[Offer]) -> None:
        """Take in what was on offer before a reload."""
        for device in (s.device for o in offers if o.plugin == PLUGIN for s in o.standings):
            if split := len(device.ids) + len(device.withheld):
                self._splits.setdefault((device.resource, device.name), split)

    def note_holdings(self, holdings: Iterable[Holding]) -> None:
        for holding in holdings:
            if new := [i for i in holding.ids if (holding.resource, i) not in self._held]:
                record = record_of(holding)
                for device_id in new:
                    terms = record.gpus.get(gpu_named_by(device_id)) if record else None
                    split = terms.split if terms else UNKNOWN_SPLIT
                    self._held[holding.resource, device_id] = split

    def split_of(self, resource: str, device_id: str) -> int | None:
        """Return the split count that the ID belonged to, or None if it was never listed."""
        if (resource, device_id) in self._held:
            return self._held[resource, device_id]
        uuid = gpu_named_by(device_id)
        split = self._splits.get((resource, uuid), 0)
        return split if device_id in slice_ids(uuid, split) else None

"""Turns an offer into the ListAndWatch message that kubelet can take."""

from agent.core.offers import Offer, held_only
from agent.kubelet.codec import encode_devices

# grpc-go's default. Above it kubelet drops the plugin, and says why only in its own log.
MAX_MESSAGE_BYTES = 4 * 2**20

_Part = tuple[tuple[str, ...], bool, tuple[int, ...]]


class Listing:
    """Keeps the encoded runs of the last list, so that one GPU's change costs one GPU's work."""

    def __init__(self) -> None:
        self._encoded: dict[_Part, bytes] = {}
        self.refused_bytes = 0
        """The size of the last list if it was too large to send, else 0."""

    def encode(self, offer: Offer, *, readmitting: bool) -> bytes:
        """Encode the offer or, if that is too large, only the IDs that pods hold."""
        parts = _parts(offer, readmitting)
        self._encoded = {part: self._encoded.get(part) or _encode(part) for part in parts}
        size = sum(map(len, self._encoded.values()))
        self.refused_bytes = size if size > MAX_MESSAGE_BYTES else 0
        if self.refused_bytes:
            return b"".join(map(_encode, _parts(held_only(offer), readmitting)))
        return b"".join(self._encoded.values())


def _parts(offer: Offer, readmitting: bool) -> list[_Part]:
    return [
        (run.ids, run.health.is_listed_healthy(readmitting=readmitting), run.numa_nodes)
        for run in offer.runs
    ]


def _encode(part: _Part) -> bytes:
    ids, healthy, numa_nodes = part
    return encode_devices(ids, healthy=healthy, numa_nodes=numa_nodes)

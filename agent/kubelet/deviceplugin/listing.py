"""Turns a device list into the ListAndWatch message that kubelet can take."""

from collections.abc import Sequence

from agent.devices.lists import DeviceList, Run, held_only
from agent.kubelet.deviceplugin.codec import encode_devices

# grpc-go's default. Above it kubelet drops the plugin, and says why only in its own log.
MAX_MESSAGE_BYTES = 4 * 2**20


class Listing:
    """Keeps the encoded runs of the last list, so that one GPU's change costs one GPU's work."""

    def __init__(self) -> None:
        self.refused_bytes = 0
        """The size of the last list if it was too large to send, else 0."""
        self._encoded: dict[tuple[str, bool], tuple[Run, bytes]] = {}

    def encode(self, device_list: DeviceList, *, readmitting: bool) -> list[bytes]:
        """Return the message in pieces. If it would be too large, it lists only the held IDs."""
        pieces = self._pieces(device_list.runs, readmitting)
        size = sum(map(len, pieces))
        self.refused_bytes = size if size > MAX_MESSAGE_BYTES else 0
        return (
            self._pieces(held_only(device_list).runs, readmitting) if self.refused_bytes else pieces
        )

    def _pieces(self, runs: Sequence[Run], readmitting: bool) -> list[bytes]:
        before, self._encoded = self._encoded, {}
        pieces = []
        for run in runs:
            healthy = run.health.is_listed_healthy(readmitting=readmitting)
            key = run.ids[0], healthy
            known, piece = before.get(key, (None, b""))
            if known != run:
                piece = encode_devices(run.ids, healthy=healthy, numa_nodes=run.numa_nodes)
            self._encoded[key] = run, piece
            pieces.append(piece)
        return pieces

"""Publishes whether a kubelet that has just started has yet to admit its pods again."""

import time
from pathlib import Path

from agent.controllers.allocations.ledger import Ledger
from agent.devices.topics import Bus, KubeletStart
from agent.kubelet.pod_resources import PodListing

# A kubelet that starts during an API outage takes its pods back only when that ends.
READMISSION_LIMIT_SECONDS = 600


class Readmission:
    def __init__(self, pod_resources_socket: Path, ledger: Ledger, bus: Bus) -> None:
        self._socket, self._ledger, self._bus = pod_resources_socket, ledger, bus
        self._readmitted: KubeletStart | None = None

    def judge(self, kubelet: KubeletStart | None, listing: PodListing | None) -> None:
        if kubelet is None or kubelet == self._readmitted:
            self._bus.readmitting.publish(False)
        elif (
            self._ledger.is_readmitted(listing)
            or not self._socket.exists()  # so we will never know
            or time.monotonic() > kubelet.at + READMISSION_LIMIT_SECONDS
        ):
            # The other pods are just behind the first, so this is published at the next listing.
            self._readmitted = kubelet
        else:
            self._bus.readmitting.publish(True)

"""What the sources of allocations share: the ledger, and the way to publish it."""

import time

from agent.aio.topic import Wakeup, subscribe
from agent.controllers.allocations.ledger import Ledger
from agent.devices.topics import Bus
from agent.notice import Notice

OUT_OF_DATE = "allocations may be out of date"


class Tracker:
    """Each source writes what it has learned into `ledger`, and then calls `publish`."""

    def __init__(self, bus: Bus) -> None:
        self.ledger = Ledger()
        self.changed_at = 0.0
        """When the published allocations last changed."""
        self.checkpoint_was_read = False
        self.checkpoint_problem = Notice(OUT_OF_DATE)
        self.pods_wanted = Wakeup()
        """Set when the API server's pods may settle something new."""
        self.listing_wanted = subscribe(bus.kubelet)
        """Set when a PodResources listing may settle something new."""
        self._bus = bus
        if not bus.device_lists.value:  # after a reload, what was known before still holds
            bus.allocations_known.publish(False)

    def publish(self) -> None:
        if not self.ledger.was_filled:
            return
        before = self._bus.allocations.value
        self._bus.allocations.publish(self.ledger.allocations())
        self._bus.allocations_known.publish(True)
        self._bus.leaving.publish(self.ledger.leaving())
        if self._bus.allocations.value is not before:
            self.changed_at = time.monotonic()
            self.listing_wanted.set()
            self.pods_wanted.set()

    def ask_for_resend(self) -> None:
        """Have the device lists sent again, which makes kubelet rewrite its checkpoint."""
        self._bus.resends.publish(self._bus.resends.value + 1)

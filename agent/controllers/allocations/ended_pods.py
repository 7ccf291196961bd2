"""Remembers, across restarts, the ended pods that kubelet's checkpoint still names.

Otherwise their entries would count again after a reboot, and a cordoned ID would look free.
"""

from pathlib import Path

from agent.controllers.allocations.tracker import OUT_OF_DATE
from agent.devices.holders import ended_pods_store
from agent.host.store import StoreError
from agent.notice import Notice


class EndedPods:
    def __init__(self, state_dir: Path) -> None:
        self.uids: frozenset[str] = frozenset()
        self.problem = Notice(OUT_OF_DATE)
        self._store = ended_pods_store(state_dir)
        self._loaded = False

    async def load(self) -> None:
        self.uids = await self._store.load() or frozenset()
        self._loaded = True

    async def remember(self, uids: frozenset[str]) -> None:
        """Store these in place of the earlier ones, unless all of them are stored already."""
        if uids <= self.uids or not self._loaded:
            return
        try:
            await self._store.save(uids)
        except StoreError as error:
            self.problem.set(str(error))
        else:
            self.uids = uids
            self.problem.clear()

"""Remembers, across restarts, the ended pods that kubelet's checkpoint still names.

Otherwise their entries would count again after a reboot, and a cordoned ID would look free.
"""

from pathlib import Path

from agent.controllers.allocations.tracker import OUT_OF_DATE
from agent.host.store import Store, StoreError
from agent.notice import Notice


class EndedPods:
    def __init__(self, state_dir: Path) -> None:
        self.uids: frozenset[str] = frozenset()
        self.problem = Notice(OUT_OF_DATE)
        self._store = Store(state_dir / "ended-pods.json", frozenset[str])

    async def load(self) -> None:
        self.uids = await self._store.load() or frozenset()

    async def remember(self, uids: frozenset[str]) -> None:
        """Store these in place of the earlier ones, unless all of them are stored already."""
        if uids <= self.uids:
            return
        try:
            await self._store.save(uids)
        except StoreError as error:
            self.problem.set(str(error))
        else:
            self.uids = uids
            self.problem.clear()

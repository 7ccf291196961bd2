"""Keeps a second agent off the node. Two would take each other's registrations for ever."""

import fcntl
import os
from collections.abc import Collection
from pathlib import Path

from agent.core.errors import AgentError


class NodeLock:
    """Locks directories themselves, so that there is no file to go stale or be cleaned away."""

    def __init__(self) -> None:
        self._held: dict[Path, int] = {}

    def hold(self, directories: Collection[Path]) -> None:
        """Hold just those that exist, or raise `AgentError` and keep the former ones."""
        wanted = {directory.resolve() for directory in directories}
        for directory in wanted - self._held.keys():
            try:
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            except OSError:
                continue  # the part that needs it will say so
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise AgentError(
                    f"another agent is already running on this node and holds {directory}; "
                    "see `device-agent status`, or stop it with `systemctl stop device-agent`"
                ) from None
            self._held[directory] = descriptor
        for directory in self._held.keys() - wanted:
            os.close(self._held.pop(directory))

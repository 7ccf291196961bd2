"""Keeps a second agent off the node. Two would take each other's registrations for ever."""

import contextlib
import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

from agent.errors import AgentError

_SIGNATURE = "user.device-agent.owner"


class NodeLock:
    """Locks directories themselves, so that there is no file to go stale or be cleaned away."""

    def __init__(self) -> None:
        self.owner = b""
        """Written on each directory that is held, where it outlasts this process and the boot."""
        self._directories: list[Path] = []
        self._held: dict[tuple[int, int], int] = {}  # descriptors, by device and inode

    def hold(self, directories: Iterable[Path]) -> None:
        """Hold just those that exist, or raise `AgentError` and keep the former ones."""
        directories, wanted = list(directories), set()
        for directory in directories:
            with contextlib.suppress(OSError):  # the component that uses it will say so
                wanted.add(self._take(directory))
                if self.owner and _owner_of(directory) != self.owner:
                    os.setxattr(directory, _SIGNATURE, self.owner)
        for inode in self._held.keys() - wanted:
            os.close(self._held.pop(inode))
        self._directories = directories

    def renew(self) -> None:
        """Also hold those that have been made, or made anew, since."""
        self.hold(self._directories)

    def was_anothers(self, directory: Path) -> bool:
        """Say whether another agent held the directory last. Without extended attributes, no."""
        return _owner_of(directory) not in (b"", self.owner)

    def _take(self, directory: Path) -> tuple[int, int]:
        status = directory.stat()
        inode = status.st_dev, status.st_ino
        if inode not in self._held:
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                raise AgentError(
                    f"another agent is already running on this node and holds {directory}; "
                    "see `device-agent status`, or stop it with `systemctl stop device-agent`"
                ) from None
            self._held[inode] = descriptor
        return inode


def _owner_of(directory: Path) -> bytes:
    try:
        return os.getxattr(directory, _SIGNATURE)
    except OSError:
        return b""

"""Writes to stderr without ever waiting for its reader. What does not fit is dropped."""

import os
import select
import sys
import threading


class _Stderr:
    """The descriptor is shared with other processes, so it cannot be made non-blocking."""

    def __init__(self) -> None:
        self.dropped = 0
        self._unsent = memoryview(b"")
        """The rest of an entry that was begun. It goes first, so that no line is cut in two."""
        self._lock = threading.RLock()

    def write(self, text: str) -> None:
        with self._lock:
            try:
                if self._flush() and _has_room():
                    self._unsent = memoryview(text.encode(errors="backslashreplace"))
                    self._flush()
                    return
            except (OSError, ValueError):  # a full disk or a closed pipe must fail nothing
                self._unsent = memoryview(b"")
            self.dropped += 1

    def _flush(self) -> bool:
        while self._unsent and _has_room():
            # A pipe or socket that has room at all takes this much at once.
            sent = os.write(sys.stderr.fileno(), self._unsent[: select.PIPE_BUF])
            self._unsent = self._unsent[sent:]
        return not self._unsent


def _has_room() -> bool:
    return bool(select.select([], [sys.stderr], [], 0)[1])


STDERR = _Stderr()

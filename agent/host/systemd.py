"""Tells systemd how we are, by its notification protocol. Outside systemd it does nothing."""

import contextlib
import os
import socket
import time


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment so that no child speaks for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        period = os.environ.pop("WATCHDOG_USEC", "")
        watched = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.watchdog_seconds = int(period) / 1e6 if watched and period.isdecimal() else 0

    def ready(self, status: str) -> None:
        self._send("READY=1", _status_line(status))

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def alive(self) -> None:
        """Call this from the loop, never from a thread: it is the loop that is watched."""
        self._send("WATCHDOG=1")

    def status(self, status: str) -> None:
        self._send(_status_line(status))

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)


def _status_line(status: str) -> str:
    return "STATUS=" + " ".join(status.split())[:500]

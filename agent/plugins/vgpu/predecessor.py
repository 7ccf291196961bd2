"""Notices whether NVIDIA's plugin, 4paradigm's or HAMi's still serves this node's GPUs."""

import socket
import time
from pathlib import Path

SOCKETS = ("nvidia-gpu.sock", "nvidia-gpu.shared.sock")
RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared")
RETURN_SECONDS = 5  # for a plugin to make its socket again after kubelet has deleted it
LISTEN_SECONDS = 1  # for a socket that has just been made to start listening


def find_predecessor(directory: Path, previous: str) -> str:
    """Return the name of the socket that answers, or "". `previous` is the last result."""
    for name in SOCKETS:
        if _answers(directory / name):
            return name
    return previous if previous and _may_return(directory, previous) else ""


def _may_return(directory: Path, name: str) -> bool:
    """Only a restarting kubelet excuses a silence. A killed plugin leaves its socket behind."""
    if not _is_absent_or_younger(directory / name, LISTEN_SECONDS):
        return False
    kubelet = directory / "kubelet.sock"
    return not _answers(kubelet) or _is_absent_or_younger(kubelet, RETURN_SECONDS)


def _is_absent_or_younger(path: Path, seconds: float) -> bool:
    try:
        return 0 <= time.time() - path.stat().st_mtime < seconds
    except OSError:
        return True


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True  # it listens, and its backlog is full
        except OSError:
            return False
    return True

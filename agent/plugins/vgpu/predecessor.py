"""Notices whether NVIDIA's plugin, 4paradigm's or HAMi's still serves this node's GPUs."""

import socket
import time
from pathlib import Path

SOCKETS = ("nvidia-gpu.sock", "nvidia-gpu.shared.sock")
RESOURCES = ("nvidia.com/gpu", "nvidia.com/gpu.shared")
RETURN_SECONDS = 5  # for a plugin to make its socket again after kubelet has deleted it


def find_predecessor(directory: Path, previous: str) -> str:
    """Return the name of the socket that answers, or "". `previous` is the last result."""
    for name in SOCKETS:
        if _answers(directory / name):
            return name
    return previous if previous and _kubelet_is_restarting(directory / "kubelet.sock") else ""


def _kubelet_is_restarting(path: Path) -> bool:
    try:
        return not _answers(path) or 0 <= time.time() - path.stat().st_mtime < RETURN_SECONDS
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

"""The host directory in which `libvgpu.so` adds up one container's use. Everything here blocks.

Limits that are already in a cache file beat the environment, so no two containers share one.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Collection
from pathlib import Path

# Kubelet saves container edits within milliseconds. If it takes longer, the directory is put back.
UNSAVED_SECONDS = 15


def caches_root(state_dir: Path) -> Path:
    return state_dir / "vgpu/cache"


def make_cache(directory: Path) -> None:
    """Any user of the container can write in it, and no other user of the host can reach it."""
    directory.parent.mkdir(mode=0o700, exist_ok=True)
    open_to_all(directory)


def open_to_all(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    # Not sticky: a container must be able to remove what another user's process left behind.
    if stat.S_IMODE(directory.stat().st_mode) != 0o777:
        directory.chmod(0o777)


def sweep_caches(root: Path, mounted: Collection[str], ended: Collection[str]) -> None:
    """Remove the directories whose holder has `ended`, and old ones that nobody has `mounted`."""
    kept = set(map(os.path.basename, mounted))  # stateDir may be reached by another path by now
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(root)):
            if entry.name not in kept and (
                entry.path in ended or abs(time.time() - entry.stat().st_mtime) > UNSAVED_SECONDS
            ):
                with contextlib.suppress(RecursionError):  # the container chose what is in it
                    shutil.rmtree(entry.path, ignore_errors=True)

"""Hears of changes in a directory through inotify, even if it does not exist yet."""

import asyncio
import contextlib
import errno
import select
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from asyncinotify import Inotify, Mask

from agent.notice import Notice

NAMES_CHANGE = Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO
_LOST_TRACK = Mask.Q_OVERFLOW | Mask.MOVE_SELF
# While inotify is used up: often enough for kubelet's 0.6 s, and then another try.
POLL_SECONDS, POLLS_PER_TRY = 0.1, 100

OnChange = Callable[[str | None], None]


async def watch_directory(
    directory: Path, on_change: OnChange, mask: Mask = NAMES_CHANGE | Mask.CLOSE_WRITE
) -> NoReturn:
    """Call `on_change` with the name of each entry that changes, until cancelled.

    It gets None when anything may have changed: as soon as the watch stands, when the directory
    is made, removed, replaced or mounted over, and when the kernel has dropped events.
    """
    polling = Notice("inotify is used up; polling", field="remedy", directory=str(directory))
    while True:
        try:
            await _follow(directory, on_change, mask)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENOSPC):
                raise
        polling.set("raise the sysctls fs.inotify.max_user_instances and max_user_watches")
        await _poll(directory, on_change)


async def _follow(directory: Path, on_change: OnChange, mask: Mask) -> NoReturn:
    # The directory's own IN_DELETE_SELF does not come while a socket in it is still open.
    # So each ancestor is watched, for the one name that leads down to the directory.
    way_down = {path.parent: path.name for path in (directory, *directory.parents) if path.name}
    watched: list[tuple[int, int]] = []

    def watch_what_exists() -> None:
        watched[:] = _inodes(directory)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for ancestor in reversed(way_down):
                inotify.add_watch(ancestor, NAMES_CHANGE)
            inotify.add_watch(directory, mask)
            # It exists, and cannot go without its parent's hearing. Busy /run need not wake us.
            for ancestor in directory.parents[1:]:
                inotify.add_watch(ancestor, Mask.MOVE_SELF)
        on_change(None)

    def on_mount() -> None:
        if _inodes(directory) != watched:
            watch_what_exists()

    with Inotify() as inotify, _watching_mounts(on_mount):
        watch_what_exists()
        while True:
            event = await inotify.get()
            name = str(event.name) if event.name else None
            where = event.watch.path if event.watch else None
            if where == directory and name:
                on_change(name)
            elif event.mask & _LOST_TRACK or (where and name and way_down.get(where) == name):
                watch_what_exists()


@contextlib.contextmanager
def _watching_mounts(on_mount: Callable[[], None]) -> Iterator[None]:
    """inotify stays on a directory that a mount has hidden. The mount table signals its changes."""
    loop = asyncio.get_running_loop()
    with Path("/proc/self/mounts").open("rb") as table, select.epoll() as changes:
        changes.register(table, select.EPOLLPRI)  # which the loop cannot wait for by itself
        loop.add_reader(changes, on_mount)
        try:
            yield
        finally:
            loop.remove_reader(changes)


def _inodes(directory: Path) -> list[tuple[int, int]]:
    found = []
    with contextlib.suppress(OSError):
        for path in (*reversed(directory.parents), directory):
            status = path.stat()
            found.append((status.st_dev, status.st_ino))
    return found


async def _poll(directory: Path, on_change: OnChange) -> None:
    before: object = object()
    for _ in range(POLLS_PER_TRY):
        now = None
        with contextlib.suppress(OSError):
            now = directory.stat().st_mtime_ns
        if now != before:
            on_change(None)
        before = now
        await asyncio.sleep(POLL_SECONDS)

"""Hears of changes in a directory through inotify, even if it does not exist yet."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from asyncinotify import Inotify, Mask

NAMES_CHANGE = Mask.CREATE | Mask.DELETE | Mask.MOVED_FROM | Mask.MOVED_TO


async def watch_directory(
    directory: Path,
    on_change: Callable[[str | None], None],
    mask: Mask = NAMES_CHANGE | Mask.CLOSE_WRITE,
) -> NoReturn:
    """Call `on_change` with the name of each entry that changes, until cancelled.

    It gets None when anything may have changed: as soon as the watch stands, when the directory
    is made, removed or replaced, and when the kernel has dropped events.
    """
    # The directory's own IN_DELETE_SELF does not come while a socket in it is still open.
    # So each ancestor is watched, for the one name that leads down to the directory.
    way_down = {path.parent: path.name for path in (directory, *directory.parents) if path.name}

    with Inotify() as inotify:

        def watch_what_exists() -> None:
            try:
                for ancestor in reversed(way_down):
                    inotify.add_watch(ancestor, NAMES_CHANGE)
                inotify.add_watch(directory, mask)
            except (FileNotFoundError, NotADirectoryError):
                pass
            on_change(None)

        watch_what_exists()
        while True:
            event = await inotify.get()
            name = str(event.name) if event.name else None
            where = event.watch.path if event.watch else None
            if where == directory and name:
                on_change(name)
            elif Mask.Q_OVERFLOW in event.mask or (where and name and way_down.get(where) == name):
                watch_what_exists()

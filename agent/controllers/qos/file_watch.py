"""Hears of writes to a changing set of files, as far as the host has inotify to spare."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

from asyncinotify import Inotify, Mask, Watch


class FileWatch:
    def __init__(self, on_write: Callable[[str], None]) -> None:
        self._on_write = on_write
        self._inotify: Inotify | None = None
        self._watches: dict[str, Watch] = {}
        self._keys: dict[Watch | None, str] = {}

    async def run(self) -> None:
        try:
            with contextlib.suppress(OSError), Inotify() as self._inotify:
                async for event in self._inotify:
                    if key := self._keys.get(event.watch):
                        self._on_write(key)
        finally:
            self._inotify, self._watches, self._keys = None, {}, {}
        await asyncio.Event().wait()

    def follow(self, keys: Collection[str], file_of: Callable[[str], str]) -> None:
        """Watch the file of each of these keys, and no other."""
        if self._inotify is None:
            return
        for key in self._watches.keys() - keys:
            watch = self._watches.pop(key)
            self._keys.pop(watch, None)
            with contextlib.suppress(OSError):
                self._inotify.rm_watch(watch)
        for key in keys - self._watches.keys():
            with contextlib.suppress(OSError):
                watch = self._watches[key] = self._inotify.add_watch(file_of(key), Mask.MODIFY)
                self._keys[watch] = key

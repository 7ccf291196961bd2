"""Runs one operation on a volume at a time, and lets it end even if its caller gives up."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from agent.aio.threads import in_thread
from agent.devices.volumes import VolumeError
from agent.errors import describe
from agent.plugins.lvm.groups import LvmError

T = TypeVar("T")
P = ParamSpec("P")

# A hundred pods that start together must not mean a hundred mkfs.
MAX_STEPS = 8


class Operations:
    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[object]] = set()
        self._steps = asyncio.Semaphore(MAX_STEPS)
        self._stopped = False

    async def run(self) -> None:
        """When this ends, so does every operation: a reload's new ones have locks of their own."""
        self._stopped = False
        try:
            await asyncio.Event().wait()
        finally:
            self._stopped = True
            for task in self._tasks:
                task.cancel()

    async def alone(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work` after all that came earlier under this key. It fails with `VolumeError`."""

        async def attempt() -> T:
            if self._stopped:
                raise VolumeError("the agent is stopping or reloading")
            try:
                return await work()
            except (OSError, LvmError) as error:
                raise VolumeError(describe(error)) from None

        def end(task: asyncio.Task[object]) -> None:
            if not task.cancelled():
                task.exception()  # marks it as seen, in case the caller has given up
            self._tasks.remove(task)
            lock.release()

        lock = self._locks.setdefault(key, asyncio.Lock())
        await lock.acquire()
        task = asyncio.create_task(attempt(), name=f"volume {key}")
        self._tasks.add(task)
        task.add_done_callback(end)
        await asyncio.wait([task])
        if task.cancelled():
            raise VolumeError("the agent is stopping or reloading")
        return task.result()

    async def step(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Make one blocking call of an operation."""
        async with self._steps:
            return await in_thread(partial(call, *args, **kwargs), name="volumes")

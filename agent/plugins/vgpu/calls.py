"""Runs the plugin's blocking calls, one at a time for each thing that can hang.

A reload builds a new plugin, but a hung call stays. So the calls belong to the event loop and not
to a plugin, and a hung GPU or disk costs one thread however many plugins have asked it.
"""

import asyncio
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from agent.aio.threads import in_thread

T = TypeVar("T")


class Calls:
    def __init__(self) -> None:
        self.closing: set[asyncio.Future[None]] = set()
        """One for each NVML session that is no longer wanted and has not been let go yet."""
        self._running: dict[Hashable, tuple[asyncio.Future[Any], float]] = {}

    async def start(
        self, key: Hashable, call: Callable[[], T], *, name: str, deadline: float | None = None
    ) -> asyncio.Future[T]:
        """Start the call on a thread once no other runs under the key.

        Raise TimeoutError if the earlier call is, or becomes, older than the deadline.
        """
        loop = asyncio.get_running_loop()
        while key in self._running:
            earlier, since = self._running[key]
            async with asyncio.timeout_at(None if deadline is None else since + deadline):
                await asyncio.wait([earlier])

        def finish(done: asyncio.Future[T]) -> None:
            del self._running[key]
            done.exception()  # marks it as seen, in case the caller has given up

        running = in_thread(call, name=name)
        running.add_done_callback(finish)
        self._running[key] = running, loop.time()
        return running

    async def call(self, name: str, call: Callable[[], T], *, deadline: float) -> T:
        """Raise TimeoutError if this call, or the one of the same name before it, hangs."""
        async with asyncio.timeout(deadline):
            return await asyncio.shield(await self.start(name, call, name=name, deadline=deadline))


def calls() -> Calls:
    return _calls_of(asyncio.get_running_loop())


@functools.lru_cache(maxsize=1)
def _calls_of(loop: asyncio.AbstractEventLoop) -> Calls:
    return Calls()

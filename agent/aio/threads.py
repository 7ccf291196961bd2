"""Runs blocking calls off the loop, on threads that cannot hold up shutdown.

`asyncio.to_thread` is right for calls that are sure to end. A driver call or a read from a
dying disk is not, and the interpreter would wait for its thread at exit.
"""

import asyncio
import contextlib
import importlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T], *, name: str) -> asyncio.Future[T]:
    """Start `call` on a daemon thread. Cancelling the future abandons the call."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[..., None], outcome: object) -> None:
        if not future.done():
            setter(outcome)

    def work() -> None:
        try:
            outcome: tuple[Callable[..., None], object] = (future.set_result, call())
        except Exception as error:
            outcome = (future.set_exception, error)
        with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
            loop.call_soon_threadsafe(settle, *outcome)

    threading.Thread(target=work, name=name, daemon=True).start()
    return future


async def import_aside(module: str) -> ModuleType:
    """Import on a thread. On the loop, aiohttp alone would keep kubelet waiting for 0.1 s."""
    return await in_thread(lambda: importlib.import_module(module), name="import")


class SerialExecutor:
    """Runs one blocking call at a time, so that a hung one costs one thread and not a pile."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._free = asyncio.Lock()

    async def call(self, call: Callable[[], T], *, deadline: float) -> T:
        """Raise TimeoutError if this call, with its wait for an earlier one, takes too long."""
        async with asyncio.timeout(deadline):
            await self._free.acquire()
            try:
                running = in_thread(call, name=self._name)
            except RuntimeError:  # the system has no thread to give
                self._free.release()
                raise
            running.add_done_callback(self._release)
            return await asyncio.shield(running)

    def _release(self, finished: asyncio.Future[T]) -> None:
        finished.exception()  # marks it as seen, in case the caller has given up
        self._free.release()

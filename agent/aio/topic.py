"""Topics that carry state, not history.

A publisher never waits. A subscriber is woken at once and after each change; a slow one skips
values but never misses the last. Use them from the event loop's thread only.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class Wakeup:
    """Tells one loop that there is work. Any number of calls to `set` make one wake-up."""

    def __init__(self) -> None:
        self._due = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self._due = True
        self._wake()

    async def wait(self, timeout: float | None = None) -> bool:
        """Wait for work, and say whether it came before the timeout."""
        if not self._due:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self._wake)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        due, self._due = self._due, False
        return due

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Topic(Generic[T]):
    """The latest value of one fact. Values are shared, so nobody may change one in place."""

    def __init__(self, initial: T) -> None:
        self._value = initial
        self._subscribers: WeakKeyDictionary[Wakeup, None] = WeakKeyDictionary()  # in order

    @property
    def value(self) -> T:
        return self._value

    def publish(self, value: T) -> None:
        if value != self._value:
            self._value = value
            for subscriber in self._subscribers:
                subscriber.set()

    async def __aiter__(self) -> AsyncIterator[T]:
        changed = subscribe(self)
        while await changed.wait():
            yield self._value


def subscribe(*topics: Topic[Any]) -> Wakeup:
    """Wake up now and after each change of any topic, for as long as the result is kept."""
    wakeup = Wakeup()
    wakeup.set()
    for topic in topics:
        topic._subscribers[wakeup] = None
    return wakeup

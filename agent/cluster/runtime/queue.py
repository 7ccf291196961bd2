"""A queue of keys to reconcile.

A waiting key appears once. No two workers hold one key, and a key added while it is held runs once
more afterwards. A reconcile that fails or overruns its deadline is retried with a growing delay.
Keys may be added before `run`. A queue runs once: afterwards it ignores them.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from agent.aio.rate_limit import TokenBucket
from agent.cluster.errors import ApiError, ConflictError
from agent.notice import Notice
from agent.telemetry.metrics import Metrics

# client-go goes up to 1000 s, which leaves a repaired cluster waiting for a quarter of an hour.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.005, 60.0
RETRIES_PER_SECOND, RETRY_BURST = 10, 100
# Room for a few requests that each use most of their own deadline.
RECONCILE_SECONDS = 120.0

# Reconciles one key. Returns the seconds after which to do it again, or None.
Reconcile = Callable[[str], Awaitable[float | None]]


class WorkQueue:
    def __init__(self, name: str, metrics: Metrics) -> None:
        self._name = name
        self._failures: dict[str, Notice] = {}
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._waiting_since: dict[str, float] = {}
        self._held_since: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._retry_delays: dict[str, float] = {}
        self._retry_budget = TokenBucket(RETRIES_PER_SECOND, RETRY_BURST)
        self._ended = False

        label = ["queue"]
        self._depth = metrics.gauge("workqueue_depth", "Keys that wait for a worker.", label)
        self._longest = metrics.gauge(
            "workqueue_longest_running_seconds", "Age of the oldest running reconcile.", label
        )
        self._waits = metrics.histogram(
            "workqueue_wait_seconds", "How long a key waited for a worker.", label
        ).labels(name)
        self._durations = metrics.histogram(
            "workqueue_work_seconds", "How long a reconcile took.", label
        ).labels(name)
        self._retries = metrics.counter(
            "workqueue_retries_total", "Reconciles that failed and were queued again.", label
        ).labels(name)

    @property
    def errors(self) -> dict[str, str]:
        """Why the last reconcile failed, for each key that awaits a retry."""
        return {key: failure.text for key, failure in self._failures.items()}

    @property
    def idle(self) -> bool:
        """No key waits or is held. Some may still be due later."""
        return not self._waiting_since and not self._held_since

    def add(self, key: str) -> None:
        if self._ended or key in self._waiting_since:
            return
        self._waiting_since[key] = time.monotonic()
        if key not in self._held_since:
            self._ready.put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Of two delayed adds, the earlier wins."""
        loop = asyncio.get_running_loop()
        due = loop.time() + seconds
        timer = self._timers.get(key)
        if self._ended or (timer and timer.when() <= due):
            return
        if timer:
            timer.cancel()
        self._timers[key] = loop.call_at(due, self._add_now, key)

    async def run(self, reconcile: Reconcile, workers: int = 1) -> None:
        self._depth.labels(self._name).set_function(lambda: len(self._waiting_since))
        self._longest.labels(self._name).set_function(self._longest_running)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(self._work(reconcile))
        finally:
            self._ended = True
            for timer in self._timers.values():
                timer.cancel()
            self._depth.remove(self._name)
            self._longest.remove(self._name)

    def _add_now(self, key: str) -> None:
        del self._timers[key]
        self.add(key)

    async def _work(self, reconcile: Reconcile) -> None:
        while True:
            key = await self._ready.get()
            began = self._held_since[key] = time.monotonic()
            self._waits.observe(began - self._waiting_since.pop(key))
            try:
                await self._reconcile_once(reconcile, key)
            finally:
                del self._held_since[key]
                if key in self._waiting_since:
                    self._ready.put_nowait(key)
            self._durations.observe(time.monotonic() - began)
            # A reconcile that finds nothing to write never waits, and thousands may be due.
            await asyncio.sleep(0)

    async def _reconcile_once(self, reconcile: Reconcile, key: str) -> None:
        try:
            async with asyncio.timeout(RECONCILE_SECONDS):
                again = await reconcile(key)
        except Exception as error:
            self._note(key, error)
            self._retry(key)
            return
        self._retry_delays.pop(key, None)
        self._failures.pop(key, None)
        if again is not None:
            self.add_after(key, again)

    def _note(self, key: str, error: Exception) -> None:
        if isinstance(error, ConflictError):  # Routine: the cache was behind.
            return
        expected = isinstance(error, ApiError)
        failure = self._failures.setdefault(
            key, Notice("reconcile failed", field="error", queue=self._name, key=key)
        )
        failure.set(str(error) if expected else repr(error), exc_info=not expected)

    def _retry(self, key: str) -> None:
        delay = self._retry_delays.get(key, FIRST_RETRY_SECONDS)
        self._retry_delays[key] = min(delay * 2, LONGEST_RETRY_SECONDS)
        self._retries.inc()
        self.add_after(key, max(delay * random.uniform(1, 1.25), self._retry_budget.reserve()))

    def _longest_running(self) -> float:
        now = time.monotonic()
        return now - min(self._held_since.values(), default=now)

"""Runs each component as a task. One that fails is logged, shown as down and started again."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import structlog

from agent.aio.backoff import Backoff
from agent.errors import AgentError, describe
from agent.notice import Notice

log = structlog.get_logger()

STOP_SECONDS = 1.5  # of the 2 s within which SIGTERM ends the process
STEADY_SECONDS = 1.0  # a component that keeps failing at once is never shown as up

Run = Callable[[], Coroutine[Any, Any, None]]


@dataclass
class ComponentState:
    up: bool = True
    restarts: int = 0
    error: str = ""


class Supervisor:
    def __init__(self) -> None:
        self.states: dict[str, ComponentState] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, name: str, run: Run) -> None:
        """Run a component until it is stopped. A component that returns has failed too."""
        if name in self._tasks:
            raise ValueError(f"{name} is already running")
        state = self.states[name] = ComponentState()
        self._tasks[name] = asyncio.create_task(_keep_running(name, run, state), name=name)

    async def stop(self, *names: str) -> None:
        """Cancel those that run, all at once, and wait a bounded time for them."""
        tasks = [self._tasks.pop(name) for name in names if name in self._tasks]
        for task in tasks:
            del self.states[task.get_name()]
            task.cancel()
        if tasks:
            _, stuck = await asyncio.wait(tasks, timeout=STOP_SECONDS)
            for task in stuck:
                log.warning("component did not stop in time", part=task.get_name())
                task.cancel()

    async def stop_all(self) -> None:
        await self.stop(*reversed(self._tasks))


async def _keep_running(name: str, run: Run, state: ComponentState) -> None:
    backoff = Backoff(0.1, 15, calm=60)
    notice = Notice("component failed; starting it again", field="error", part=name)
    while True:
        failure = await _run_once(name, run, state)
        delay, error = backoff.next(), describe(failure)
        if not state.error:
            notice.clear()
        notice.set(error, level="error", exc_info=None if _is_understood(failure) else failure)
        state.up, state.error = False, error
        state.restarts += 1
        del failure  # its traceback keeps the failed run's objects alive
        await asyncio.sleep(delay)


async def _run_once(name: str, run: Run, state: ComponentState) -> BaseException:
    """Give the run a task of its own, so that no cancellation inside it is taken for our stop."""
    attempt = asyncio.create_task(run(), name=f"{name} run")
    try:
        if not (await asyncio.wait([attempt], timeout=STEADY_SECONDS))[0]:
            state.up, state.error = True, ""
            await asyncio.wait([attempt])
    except asyncio.CancelledError:
        attempt.cancel()
        try:
            await attempt
        except Exception as error:
            log.warning("component failed while stopping", part=name, error=describe(error))
        raise
    failure = None if attempt.cancelled() else attempt.exception()
    return failure or AgentError("it ended by itself")


def _is_understood(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_understood, error.exceptions))
    return isinstance(error, AgentError)

"""Keeps the components in line with the configuration, restarting only those that changed."""

import asyncio
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import structlog

from agent.aio.topic import Wakeup
from agent.manager.supervisor import Supervisor

log = structlog.get_logger()


class Component(Protocol):
    """What the supervisor runs. See `report` for how one explains itself."""

    async def run(self) -> None:
        """Work until cancelled. After a crash this is called again, on the same object."""


P = TypeVar("P", bound=Component)
A = ParamSpec("A")


class Components:
    def __init__(self) -> None:
        self.supervisor = Supervisor()
        self.built: dict[str, Any] = {}
        self.changed = Wakeup()
        """Set when `keep` is due again, as when a component that could not be built now can."""
        self._recipes: dict[str, tuple[object, ...]] = {}

    async def keep(self, name: str, build: Callable[A, P], *args: A.args, **kwargs: A.kwargs) -> P:
        """Run `build(*args)`, unless what runs under this name was built from equal ones.

        So when a component is rebuilt, each one that has it as an argument is rebuilt too.
        """
        recipe = (build, args, kwargs)
        if self._recipes.get(name) != recipe:
            if name in self.built:
                log.info("settings changed; restarting component", part=name)
            component = build(*args, **kwargs)
            await self.drop(name)
            self.built[name], self._recipes[name] = component, recipe
            self.supervisor.start(name, component.run)
        kept: P = self.built[name]
        return kept

    async def try_to_keep(
        self, name: str, build: Callable[A, P], *args: A.args, **kwargs: A.kwargs
    ) -> P | None:
        """As `keep`, but a component that cannot be built is down, and is tried with back-off."""

        async def try_again() -> None:
            build(*args, **kwargs)
            self.changed.set()
            await asyncio.Event().wait()

        try:
            return await self.keep(name, build, *args, **kwargs)
        except Exception:
            await self.drop(name)
            self.supervisor.start(name, try_again)
            return None

    async def drop(self, name: str) -> None:
        await self.supervisor.stop(name)
        self.built.pop(name, None)
        self._recipes.pop(name, None)

    async def before_stop(self) -> None:
        """Await `before_stop()` of each component that has one, while all of them still run."""
        for name, component in list(self.built.items()):
            try:
                if hasattr(component, "before_stop"):
                    await component.before_stop()
            except Exception:
                log.exception("component failed while stopping", part=name)

"""Keeps the components in line with the configuration, restarting only those that changed."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import structlog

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

    async def drop(self, name: str) -> None:
        await self.supervisor.stop(name)
        self.built.pop(name, None)
        self._recipes.pop(name, None)

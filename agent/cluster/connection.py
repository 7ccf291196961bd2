"""Keep a transport in step with the credentials on disk.

A new token is used from the next request on. A new certificate needs new connections, and the old
ones are closed, because a watch would otherwise go on under an identity that is about to expire.
"""

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import structlog

from agent.aio.threads import SerialExecutor, import_aside
from agent.cluster import credentials
from agent.cluster.credentials import Credentials
from agent.cluster.errors import CredentialsError

if TYPE_CHECKING:
    from agent.cluster.transport import Transport

log = structlog.get_logger()

# Tokens are replaced well before they expire; client-go also looks once a minute.
RELOAD_SECONDS = 60
LOAD_DEADLINE_SECONDS = credentials.EXEC_PLUGIN_SECONDS + 5


class Connection:
    def __init__(self, kubeconfig: Path | None, context: str = "") -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self._current: tuple[Credentials, Transport] | None = None
        self._opened = asyncio.Event()
        self._loading = asyncio.Lock()
        self._reader = SerialExecutor("credentials")
        self._loaded_at = 0.0

    @property
    def credentials(self) -> Credentials | None:
        return self._current[0] if self._current else None

    async def opened(self) -> tuple[Credentials, "Transport"]:
        """Wait until there are credentials."""
        while self._current is None:
            await self._opened.wait()
        return self._current

    async def load(self) -> None:
        """Open, or take up what has changed. On `CredentialsError` all stays as it was."""
        async with self._loading:
            self._loaded_at = time.monotonic()
            try:
                read = partial(credentials.load, self._kubeconfig, self._context)
                found = await self._reader.call(read, deadline=LOAD_DEADLINE_SECONDS)
            except TimeoutError:
                raise CredentialsError("reading the kubeconfig timed out") from None
            old = self._current
            if old and msgspec.structs.replace(old[0], token=found.token) == found:
                self._current = found, old[1]
                return
            module = await import_aside("agent.cluster.transport")
            self._current = found, module.Transport(found)
            self._opened.set()
            if old:
                log.info("credentials changed", source=found.source)
                await old[1].close()

    async def reload_if_due(self) -> None:
        if time.monotonic() - self._loaded_at >= RELOAD_SECONDS:
            await self.reload()

    async def reload(self) -> None:
        """Like `load`, but files caught in mid-rotation are no reason to fail a request."""
        try:
            if self._current:  # A request that outlives `close` must not open us again.
                await self.load()
        except CredentialsError as error:
            log.debug("keeping the old credentials", error=str(error))

    async def close(self) -> None:
        old, self._current = self._current, None
        self._opened.clear()
        if old:
            await old[1].close()

"""Looks for credentials until there are some, and then reloads them at intervals."""

import asyncio

import structlog

from agent.aio.backoff import Backoff
from agent.cluster.connection import RELOAD_SECONDS, Connection
from agent.cluster.errors import CredentialsError, NoCredentialsError
from agent.notice import Notice

log = structlog.get_logger()

# A kubeconfig can appear in five places, and nothing urgent depends on it: looking is enough.
FIRST_SEARCH_SECONDS, LONGEST_SEARCH_SECONDS = 0.25, 5.0


class CredentialsFollower:
    def __init__(self, connection: Connection) -> None:
        self.error: CredentialsError | None = None
        """Why the last attempt to load credentials failed, if it did."""
        self._connection = connection
        self._waiting = Notice("waiting for credentials")

    async def run(self) -> None:
        search = Backoff(FIRST_SEARCH_SECONDS, LONGEST_SEARCH_SECONDS)
        while True:
            was_connected = self._connection.credentials is not None
            try:
                await self._connection.load()
            except CredentialsError as error:
                routine = isinstance(error, NoCredentialsError)
                self._waiting.set(str(error), level="info" if routine else "warning")
                self.error = error
                await asyncio.sleep(search.next())
                continue
            if not was_connected and (found := self._connection.credentials):
                log.info("credentials found", source=found.source, server=found.server)
            self.error = None
            self._waiting.clear()
            await asyncio.sleep(RELOAD_SECONDS)

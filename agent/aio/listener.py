"""Accepts connections within limits, so that no client can use up our descriptors or memory.

When it is full, the connection that has waited longest for an answer makes room for a new one.
So idle connections do not lock an honest client out either.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, cast

BACKLOG = 1024  # these wait in the kernel, and cost us no descriptor
HANDSHAKE_SECONDS = 10
# A connection is safe for this long, so that a burst of honest clients queues up instead.
YOUNG_SECONDS = 0.25
NO_DESCRIPTOR_SECONDS = 1


class Limits(NamedTuple):
    connections: int
    idle_seconds: float
    """From a connection's start or last answer to its next answer."""
    request_bytes: int
    """What one connection may send between two answers."""
    total_bytes: int
    """The same, for all connections together. Beyond it, the one that has sent most is closed."""


class _Connection(asyncio.Protocol):
    """Stands between a transport and the real protocol, to count what comes in."""

    def __init__(self, raw: socket.socket, inner: Any, listener: "Listener") -> None:
        self.answered_at, self.held_bytes = time.monotonic(), 0
        self.transport: asyncio.Transport | None = None
        self.lost = asyncio.Event()
        self._raw, self._inner, self._listener = raw, inner, listener

    def abort(self) -> None:
        self.held_bytes = 0
        if self.transport:
            self.transport.abort()
        else:
            with contextlib.suppress(OSError):
                self._raw.shutdown(socket.SHUT_RDWR)  # which fails its TLS handshake

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.held_bytes += len(data)
        self._listener.shed_bytes(self)
        if self.held_bytes:
            self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        keep_open: bool | None = self._inner.eof_received()
        return keep_open

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()
        self._inner.connection_lost(error)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


class Listener:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._connections: set[_Connection] = set()

    def answered(self, transport: asyncio.BaseTransport | None) -> None:
        """Start the idle time and the count of bytes of this transport's connection anew."""
        for connection in self._connections:
            if connection.transport is transport:
                connection.answered_at, connection.held_bytes = time.monotonic(), 0

    def shed_bytes(self, sender: _Connection) -> None:
        if sender.held_bytes > self._limits.request_bytes:
            sender.abort()
        elif sum(each.held_bytes for each in self._connections) > self._limits.total_bytes:
            max(self._connections, key=lambda each: each.held_bytes).abort()

    @contextlib.asynccontextmanager
    async def serving(
        self,
        sockets: Sequence[socket.socket],
        protocol: Callable[[], asyncio.BaseProtocol],
        tls: ssl.SSLContext | None = None,
    ) -> AsyncIterator[None]:
        """Serve on listening sockets. Afterwards they are closed, with all their connections."""
        accepting = [asyncio.create_task(self._accept(each, protocol, tls)) for each in sockets]
        try:
            yield
        finally:
            for task in accepting:
                task.cancel()
            await asyncio.wait(accepting)

    async def _accept(
        self,
        listening: socket.socket,
        protocol: Callable[[], asyncio.BaseProtocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        listening.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            with listening:
                while True:
                    try:
                        raw, _ = await asyncio.get_running_loop().sock_accept(listening)
                    except OSError:
                        await asyncio.sleep(NO_DESCRIPTOR_SECONDS)
                        continue
                    connection = _Connection(raw, protocol(), self)
                    self._connections.add(connection)
                    tasks.create_task(self._keep(raw, connection, tls))
                    await self._make_room()

    async def _make_room(self) -> None:
        await asyncio.sleep(0)  # a long queue of connections must not keep the loop
        while len(self._connections) > self._limits.connections:
            oldest = min(self._connections, key=lambda each: each.answered_at)
            if time.monotonic() > oldest.answered_at + YOUNG_SECONDS:
                oldest.abort()
                self._connections.remove(oldest)
            else:
                await asyncio.sleep(YOUNG_SECONDS / 10)

    async def _keep(
        self, raw: socket.socket, connection: _Connection, tls: ssl.SSLContext | None
    ) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                raw,
                ssl=tls,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None,
            )
            idle = self._limits.idle_seconds
            while not connection.lost.is_set():
                if (left := connection.answered_at + idle - time.monotonic()) <= 0:
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await connection.lost.wait()
        except OSError:
            pass  # anyone can fail a handshake
        finally:
            connection.abort()
            self._connections.discard(connection)


async def listen(host: str | None, port: int) -> list[socket.socket]:
    """Listen on each address of `host`, or on all if there is none. Raises OSError."""
    server = await asyncio.get_running_loop().create_server(
        asyncio.Protocol, host, port, start_serving=False
    )
    sockets = [each.dup() for each in server.sockets]
    server.close()
    for each in sockets:
        each.listen(BACKLOG)
    return sockets

"""gRPC over the Unix sockets in kubelet's directories."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

import structlog
from grpclib.client import Channel
from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.base import CodecBase
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from grpclib.server import Server

log = structlog.get_logger()

CALL_FAILURES = (OSError, GRPCError, ProtocolError, StreamTerminatedError)
"""All the ways in which a call to kubelet fails. A timeout is an OSError."""

SocketId = tuple[int, int]


def socket_id(path: Path) -> SocketId | None:
    """Tell one socket from the next under its name. Inode numbers alone are reused."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def explain_failure(error: Exception) -> str:
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    return str(error) or "no answer in time"


def connect(path: Path) -> Channel:
    return Channel(path=str(path), codec=ProtoCodec())


class _Methods(dict[str, Handler]):
    """grpclib's own refusal lacks a content type, so clients read it as a broken server."""

    def get(self, name: str, _default: Any = None, /) -> Handler:  # type: ignore[override]
        async def refuse(_call: Any) -> None:
            log.warning("call of an unknown method", method=name[:100])
            raise GRPCError(Status.UNIMPLEMENTED, "method not found")

        return super().get(name) or Handler(refuse, Cardinality.UNARY_UNARY, bytes, bytes)


class _ClosingServer(Server):
    """Also ends its connections on `close`. Kubelet would keep them, and believe in us."""

    def __init__(self, service: Any, codec: CodecBase) -> None:
        super().__init__([service], codec=codec)
        self._mapping = _Methods(self._mapping)
        self._connections: WeakSet[H2Protocol] = WeakSet()

    def _protocol_factory(self) -> H2Protocol:
        protocol = super()._protocol_factory()
        self._connections.add(protocol)
        return protocol

    def close(self) -> None:
        super().close()
        for protocol in list(self._connections):
            if hasattr(protocol, "processor"):  # absent until the connection is made
                protocol.processor.close()


@contextlib.asynccontextmanager
async def serving(service: Any, path: Path, codec: CodecBase) -> AsyncIterator[SocketId | None]:
    """Serve on a new socket, in place of any stale one, and leave nothing behind."""
    path.unlink(missing_ok=True)
    server = _ClosingServer(service, codec)
    await server.start(path=str(path))
    made = socket_id(path)
    try:
        yield made
    finally:
        server.close()
        if socket_id(path) == made:
            path.unlink(missing_ok=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await server.wait_closed()

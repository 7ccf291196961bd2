import asyncio
import contextlib

import pytest

from agent.aio.listener import Limits, Listener, listen
from tests.support.wait import eventually

LIMITS = Limits(connections=4, idle_seconds=60, request_bytes=100, total_bytes=150)


@pytest.fixture
async def serve():
    """Start a server that answers each line, and return a function that connects to it."""

    async def start(limits=LIMITS):
        listener, sockets = Listener(limits), await listen("127.0.0.1", 0)

        class Lines(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport = transport

            def data_received(self, data):
                if data.endswith(b"\n"):
                    listener.answered(self.transport)
                    self.transport.write(b"ok\n")

        async def connect(sending=b""):
            reader, writer = await asyncio.open_connection(*sockets[0].getsockname())
            stack.callback(writer.close)
            writer.write(sending)
            return reader, writer

        await stack.enter_async_context(listener.serving(sockets, Lines))
        return connect

    async with contextlib.AsyncExitStack() as stack:
        yield start


def is_closed(reader):
    return reader.at_eof() or reader.exception() is not None


async def test_idle_connections_make_room_for_an_honest_one(serve):
    connect = await serve()
    idle = [(await connect())[0] for _ in range(10)]
    reader, _ = await connect(b"\n")
    assert await reader.readline() == b"ok\n"
    await eventually(lambda: [*map(is_closed, idle)] == [True] * 7 + [False] * 3)


async def test_a_connection_that_gets_no_answer_is_closed(serve):
    connect = await serve(LIMITS._replace(idle_seconds=0.05))
    reader, _ = await connect(b"half a request")
    await eventually(lambda: is_closed(reader))


async def test_bytes_are_limited_for_each_request_and_for_all_together(serve):
    connect = await serve()
    too_long, largest, small = [(await connect(b"x" * size))[0] for size in (101, 90, 70)]
    await eventually(lambda: is_closed(too_long) and is_closed(largest))
    reader, writer = await connect()
    for _ in range(5):
        writer.write(b"x" * 60 + b"\n")
        assert await reader.readline() == b"ok\n"
    assert not is_closed(small)

"""A loopback server whose every answer a test scripts, for failures a real one will not stage."""

import asyncio
import contextlib
import json
from urllib.parse import parse_qsl, urlsplit

import yaml


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def write_kubeconfig(path, server="https://127.0.0.1:1", user=None, **cluster):
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user or {}}],
    }
    path.write_text(yaml.safe_dump(config))
    return path


class Exchange:
    """One request, which waits until the test answers it."""

    def __init__(self, head, writer):
        start, *fields = head.decode().strip().split("\r\n")
        self.method, target, _ = start.split()
        self.path = urlsplit(target).path
        self.query = dict(parse_qsl(urlsplit(target).query))
        self.headers = dict(field.split(": ", 1) for field in fields)
        self.body = None
        self._writer = writer

    def reply(self, body, status=200, **headers):
        self.start(status, **headers)
        self.send(body if isinstance(body, bytes) else json.dumps(body).encode())
        self.end()

    def refuse(self, status, message="no", **headers):
        self.reply({"kind": "Status", "code": status, "message": message}, status, **headers)

    def page(self, *items, version="10", more=""):
        self.reply({"metadata": {"resourceVersion": version, "continue": more}, "items": items})

    def start(self, status=200, **headers):
        extra = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n{extra}"
        self._writer.write(f"{head}\r\n".encode())
        return self

    def send(self, chunk):
        self._writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def event(self, type_, body):
        self.send(json.dumps({"type": type_, "object": body}).encode() + b"\n")

    def end(self):
        self.send(b"")
        self.drop()

    def drop(self):
        self._writer.close()


class Server:
    def __init__(self):
        self.waiting = asyncio.Queue()
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    async def next(self):
        return await asyncio.wait_for(self.waiting.get(), 20)

    async def next_list(self):
        exchange = await self.next()
        assert "watch" not in exchange.query, exchange.query
        # Only the list of one node's pods may come from the server's cache.
        if not exchange.query.get("fieldSelector", "").startswith("spec.nodeName="):
            assert "resourceVersion" not in exchange.query, exchange.query
        return exchange

    async def next_watch(self, since):
        exchange = await self.next()
        assert (exchange.query.get("watch"), exchange.query.get("resourceVersion")) == (
            "true",
            since,
        )
        return exchange

    async def _accept(self, reader, writer):
        self._writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            exchange = Exchange(await reader.readuntil(b"\r\n\r\n"), writer)
            if length := int(exchange.headers.get("Content-Length", 0)):
                exchange.body = json.loads(await reader.readexactly(length))
            self.waiting.put_nowait(exchange)

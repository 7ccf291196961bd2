"""Serves the control socket, to root and to the user that the agent runs as."""

import asyncio
import contextlib
import os
import socket
from pathlib import Path

import msgspec
from asyncinotify import Mask

from agent.aio.listener import BACKLOG, Limits, Listener
from agent.aio.topic import Wakeup
from agent.devices.cordons import CordonBook
from agent.errors import AgentError
from agent.host.peer import peer_of
from agent.host.watch import watch_directory
from agent.status.control import ANSWER_SECONDS, SOCKET_NAME, Reply, Request
from agent.status.overview import Overview

MAX_REQUEST_BYTES = 2**16
LIMITS = Limits(connections=32, idle_seconds=ANSWER_SECONDS, request_bytes=2**20, total_bytes=2**22)


class ControlServer:
    def __init__(self, runtime_dir: Path, overview: Overview, cordons: CordonBook) -> None:
        self._path = runtime_dir / SOCKET_NAME
        self._overview = overview
        self._cordons = cordons
        self.listening = asyncio.Event()

    async def run(self) -> None:
        """Listen, and listen anew whenever somebody removes the socket."""
        changed = Wakeup()
        async with asyncio.TaskGroup() as tasks:
            gone = Mask.DELETE | Mask.MOVED_FROM
            tasks.create_task(watch_directory(self._path.parent, lambda _: changed.set(), gone))
            while True:
                async with Listener(LIMITS).serving([self._listen()], self._protocol):
                    try:
                        while self._path.exists():
                            await changed.wait()
                    finally:
                        self._path.unlink(missing_ok=True)

    def _protocol(self) -> asyncio.BaseProtocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(MAX_REQUEST_BYTES), self._serve)

    def _listen(self) -> socket.socket:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            server = socket.create_server(str(self._path), family=socket.AF_UNIX, backlog=BACKLOG)
            self._path.chmod(0o600)
        except OSError as error:
            raise AgentError(
                f"cannot listen on {self._path}: {error.strerror or error}; run as root, "
                "or set runtimeDir to a short path that you may write"
            ) from error
        finally:
            self.listening.set()
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        uid = peer_of(writer.get_extra_info("socket")).uid
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                line = await reader.readline()
            except ValueError:
                reply = Reply(error=f"the request is longer than {MAX_REQUEST_BYTES} bytes")
            else:
                reply = await self._answer(uid, line)
            writer.write(msgspec.json.encode(reply))
            await writer.drain()

    async def _answer(self, uid: int, line: bytes) -> Reply:
        if uid not in (0, os.geteuid()):
            return Reply(error="only root may use the control socket; run this with sudo")
        try:
            request = msgspec.json.decode(line, type=Request)
            match request.command:
                case "status":
                    return Reply(status=self._overview.status())
                case "config":
                    return Reply(config=msgspec.to_builtins(self._overview.config, enc_hook=str))
                case "cordon":
                    return Reply(message=await self._cordons.cordon(request.device, request.reason))
                case "uncordon":
                    return Reply(message=await self._cordons.uncordon(request.device))
        except RecursionError:
            return Reply(error="the request is nested too deeply; send one flat JSON object")
        except (msgspec.DecodeError, UnicodeError) as error:
            return Reply(error=f"the agent does not know this request ({error}); upgrade it")
        except AgentError as error:
            return Reply(error=str(error))

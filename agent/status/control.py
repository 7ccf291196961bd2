"""The control socket's protocol and client: one JSON line in, one JSON document out.

It imports no asyncio, so that `status` starts quickly.
"""

import socket
from pathlib import Path
from typing import Any, Literal

import msgspec

from agent.errors import AgentError
from agent.status.model import Status

SOCKET_NAME = "control.sock"
ANSWER_SECONDS = 10


class NotRunningError(AgentError):
    """No agent listens on the control socket."""


class Request(msgspec.Struct, frozen=True):
    command: Literal["status", "config", "cordon", "uncordon"]
    device: str = ""
    reason: str = ""


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    error: str = ""
    message: str = ""
    status: Status | None = None
    config: Any = None
    """The settings in force, with the keys of the configuration file."""


def ask(runtime_dir: Path, request: Request) -> Reply:
    """Raise `AgentError` if the agent cannot be reached or refuses."""
    path = runtime_dir / SOCKET_NAME
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(str(path))
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                reply = msgspec.json.decode(stream.read(), type=Reply)
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotRunningError(
            f"the agent is not running (nothing listens on {path}); start it with "
            "`systemctl start device-agent`, or `device-agent run`"
        ) from None
    except PermissionError:
        raise AgentError(f"only root may use {path}; run this with sudo") from None
    except (OSError, msgspec.DecodeError) as error:
        raise AgentError(
            f"no usable answer on {path} ({error}); see `journalctl -u device-agent`, "
            "and restart the agent if it is of another release than this command"
        ) from None
    if reply.error:
        raise AgentError(reply.error)
    return reply


def fetch_status(runtime_dir: Path) -> Status:
    status = ask(runtime_dir, Request("status")).status
    if status is None:
        raise AgentError("the agent answered without its status; restart it")
    return status

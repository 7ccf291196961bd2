"""Reads what the container runtime tells a hook: the OCI state, and the bundle's config.json."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from agent.errors import AgentError
from agent.plugins.fpga.names import (
    AFU_VARIABLE,
    HOOK_MODULE,
    REGION_VARIABLE,
    is_hex,
    normalise,
    split_pair_variable,
)
from agent.plugins.fpga.sysfs import is_port


class Wish(NamedTuple):
    """One pair of variables: a card with this interface is to hold this function."""

    number: str
    interface_id: str
    afu_id: str


class Container(NamedTuple):
    wishes: list[Wish]
    ports: set[str]
    allocated: list[str]
    """The cards for which the runtime will run this hook, in that order."""


def read_container(state: bytes) -> Container:
    bundle = _parse(state, "the OCI state on standard input").get("bundle")
    if not isinstance(bundle, str) or not bundle:
        raise AgentError("the OCI state on standard input names no bundle")
    path = Path(bundle, "config.json")
    try:
        config = _parse(path.read_bytes(), str(path))
    except (OSError, ValueError) as error:
        raise AgentError(f"cannot read the container's configuration: {error}") from None
    try:
        env = [entry.partition("=")[::2] for entry in _list(config, "process", "env")]
        nodes = {PurePath(device["path"]).name for device in _list(config, "linux", "devices")}
        allocated = [
            word.removeprefix("--card=")
            for hook in _list(config, "hooks", "createRuntime")
            if HOOK_MODULE in (hook.get("args") or ())
            for word in hook["args"]
            if word.startswith("--card=")
        ]
    except (AttributeError, KeyError, TypeError):
        raise AgentError(f"{path} is not an OCI runtime configuration") from None
    return Container(_wishes(env), set(filter(is_port, nodes)), allocated)


def _wishes(env: Iterable[tuple[str, str]]) -> list[Wish]:
    values = {pair: value for name, value in env if (pair := split_pair_variable(name))}
    if not values:
        raise AgentError(
            f"the container has no {REGION_VARIABLE}_1 and {AFU_VARIABLE}_1; on a node in mode "
            "region, ask for an AcceleratorFunction of mode region, so that the webhook adds them"
        )

    def read(variable: str, number: str) -> str:
        if (variable, number) not in values:
            raise AgentError(f"the container has half a pair: {variable}_{number} is missing")
        text = values[variable, number]
        # The IDs become a path.
        if not is_hex(normalise(text)):
            raise AgentError(f"{variable}_{number} is {text[:64]!r}, which is not an ID in hex")
        return normalise(text)

    numbers = sorted({number for _, number in values}, key=lambda text: (int(text), text))
    return [Wish(n, read(REGION_VARIABLE, n), read(AFU_VARIABLE, n)) for n in numbers]


def _parse(content: bytes, what: str) -> dict[str, Any]:
    try:
        document = json.loads(content.decode(errors="replace"))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise AgentError(f"{what} is not a JSON object")
    return document


def _list(config: dict[str, Any], section: str, key: str) -> list[Any]:
    return list((config.get(section) or {}).get(key) or ())

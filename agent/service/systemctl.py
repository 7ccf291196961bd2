"""The one place that runs systemctl and journalctl."""

import os
import subprocess
from pathlib import Path

from agent.core.errors import AgentError
from agent.service.unit import BUILD_VARIABLE, NAME

DEADLINE_SECONDS = 60  # a restart takes at most the unit's TimeoutStopSec and TimeoutStartSec


def is_booted() -> bool:
    """Whether systemd runs this host, by the test that sd_booted(3) documents."""
    return Path("/run/systemd/system").is_dir()


def require_root_and_systemd(command: str) -> None:
    if os.geteuid() != 0:
        raise AgentError(f"`{command}` needs root; run it with sudo, or add --dry-run to look")
    if not is_booted():
        raise AgentError(
            "systemd does not run this host; have its service manager run `device-agent run` "
            "before kubelet"
        )


def systemctl(*arguments: str) -> str:
    return _run("systemctl", *arguments)


def properties() -> dict[str, str]:
    """Our unit as systemd has loaded it, with every drop-in. Empty without systemd."""
    lines = systemctl("show", "--all", NAME).splitlines() if is_booted() else []
    return {key: value for key, _, value in (line.partition("=") for line in lines)}


def running_build(unit: dict[str, str]) -> str | None:
    """The build that the running agent was started as, or None if none runs or we may not look."""
    try:
        environment = Path(f"/proc/{unit.get('MainPID', 0)}/environ").read_bytes()
    except OSError:
        return None
    pairs = (entry.partition("=") for entry in os.fsdecode(environment).split("\0"))
    return next((value for name, _, value in pairs if name == BUILD_VARIABLE), "")


def last_log_lines() -> list[str]:
    try:
        return _run("journalctl", f"--unit={NAME}", "--lines=15", "--output=cat").splitlines()
    except AgentError:
        return []


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise AgentError(f"cannot run `{' '.join(command)}`: {error}") from None
    if done.returncode:
        raise AgentError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}")
    return done.stdout

"""The running agent's environment, where it decides what a look at the host sees.

A drop-in may give the service variables that the shell lacks, and the shell often has a KUBECONFIG
that the service lacks. Judged by the shell's, `doctor` and a preview would contradict the agent.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import agent
from agent.config import load_config
from agent.errors import AgentError
from agent.host.peer import environment_of
from agent.manager.findings import Check, Finding
from agent.status.control import fetch_status

_DECISIVE = re.compile(
    r"KUBECONFIG|NODE_NAME|KUBERNETES_SERVICE_\w+|LVM_\w+|LD_\w+|SSL_CERT_\w+|(?i:\w+_proxy)"
)


def agents_environment(config_file: Path) -> dict[str, str] | None:
    """Return the running agent's environment, if a check would see something else in it."""
    try:
        theirs = environment_of(fetch_status(load_config(config_file).runtime_dir).pid)
    except (AgentError, OSError):
        return None  # the checks say why
    theirs.pop("NOTIFY_SOCKET", None)  # or a tool that a check runs might speak for the service
    return theirs if _differing(theirs) or theirs.get("PATH") != os.environ.get("PATH") else None


def run_in(environment: dict[str, str], module: str, config_file: Path) -> bytes:
    """Return the module's output. A process cannot change where its own libraries are found."""
    done = subprocess.run(
        [sys.executable, "-m", module, config_file],
        cwd=Path(agent.__file__).parents[1],
        env=environment,
        stdout=subprocess.PIPE,
    )
    if done.returncode:
        raise AgentError("this did not run in the agent's environment; see the error above")
    return done.stdout


def name_differences(theirs: dict[str, str]) -> list[Finding]:
    """A proxy's address may hold a password, so only its name is shown."""
    words = [
        f"no {name}"
        if name not in theirs
        else (f"its own {name}" if "proxy" in name.lower() else f"{name}={theirs[name]}")
        for name in _differing(theirs)
    ]
    text = f"unlike this shell it has {', '.join(words)}, and so did these checks"
    return [Check("agent").ok(text)] if words else []


def _differing(theirs: dict[str, str]) -> list[str]:
    names = sorted(filter(_DECISIVE.fullmatch, {*theirs, *os.environ}))
    return [name for name in names if theirs.get(name) != os.environ.get(name)]

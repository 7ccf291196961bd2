"""The agent as a service of the sandboxed systemd."""

import json
import sysconfig
from pathlib import Path

from tests.support.needs import ROOT

UNIT = "device-agent.service"
CONFIG = "/etc/device-agent/config.yaml"
# It does nothing but start, which is all that ordering is about.
KUBELET = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"


def copy_program(systemd, directory):
    """Give a new venv inside its own copy of the agent, and return the command.

    The libraries are those of the tests' environment, so this takes no network.
    """
    python = Path(sysconfig.get_config_var("BINDIR")) / f"python{sysconfig.get_python_version()}"
    systemd.run(python, "-m", "venv", "--without-pip", directory)
    packages = package_of(directory).parent
    systemd.run("cp", "-r", "--preserve=timestamps", ROOT / "agent", packages)
    systemd.run("cp", ROOT / "systemd" / UNIT, packages / "agent")
    systemd.write(packages / "libraries.pth", sysconfig.get_path("purelib"))
    # As pip writes a script whose path may have a space.
    script = (
        f"#!/bin/sh\n'''exec' '{directory}/bin/python' \"$0\" \"$@\"\n' '''\n"
        "from agent.cli.main import main\nraise SystemExit(main())\n"
    )
    systemd.write(f"{directory}/bin/device-agent", script, mode=0o755)
    return f"{directory}/bin/device-agent"


def package_of(directory):
    return Path(directory, f"lib/python{sysconfig.get_python_version()}/site-packages/agent")


def status(systemd, *arguments):
    return json.loads(systemd.run("device-agent", "status", "-o", "json", *arguments).stdout)


def main_pid(systemd):
    return systemd.show(UNIT, "MainPID")

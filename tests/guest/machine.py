"""A cluster whose one working node is an emulated machine, with the agent as its service."""

import contextlib
import json
import subprocess
import sys

from tests.support.cluster.pods import pod_manifest
from tests.support.needs import ROOT
from tests.support.shared import shared_path

NODE, IMAGE = "guest-1", "testbed.local/busybox:1"

_INSTALL = """
tar -C /opt -x
printf '#!/bin/sh\\nPYTHONPATH=/opt/packages exec python3 -c "%s" "$@"\\n' \
    'import sys; from agent.cli.main import main; sys.exit(main())' >/usr/local/bin/device-agent
chmod +x /usr/local/bin/device-agent
mv /opt/device-agent.service /etc/systemd/system
mkdir -p /etc/device-agent /etc/systemd/system/device-agent.service.d
printf '[Service]\\nRestart=no\\n' >/etc/systemd/system/device-agent.service.d/test.conf
systemctl daemon-reload
"""


class Guest:
    def __init__(self, directory):
        self._directory = directory

    def sh(self, script, stdin=b""):
        """Run a script as root on the machine, and return its output."""
        return self.tool("guest-node", "run", "sh", "-ec", script, stdin=stdin)

    def kubectl(self, *words, stdin=b""):
        return self.tool("testbed", "run", "kubectl", *words, stdin=stdin)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def create(self, manifest):
        self.kubectl("create", "-f", "-", stdin=json.dumps(manifest).encode())

    def create_pod(self, name, limits=None, script=None, **spec):
        """The pod sees the machine's /run/flags as /flags."""
        flags = {"name": "flags", "hostPath": {"path": "/run/flags", "type": "DirectoryOrCreate"}}
        manifest = pod_manifest(name, limits, script, nodeName=NODE, volumes=[flags], **spec)
        for each in manifest["spec"]["containers"]:
            each |= {"image": IMAGE, "volumeMounts": [{"name": "flags", "mountPath": "/flags"}]}
        self.create(manifest)

    def tool(self, name, verb, *words, stdin=b""):
        command = [shared_path(name), verb, self._directory, *words]
        done = subprocess.run(command, input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()


@contextlib.contextmanager
def running_guest(directory):
    archive, guest = _packages(directory), Guest(directory / "cluster")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(guest.tool, "testbed", "down")
        guest.tool("testbed", "up")
        guest.tool("testbed", "stop", "kubelet")  # The emulator needs the CPU.
        cleanup.callback(guest.tool, "guest-node", "down")
        guest.tool("guest-node", "up", NODE)
        guest.sh(_INSTALL, stdin=archive)
        yield guest


def _packages(directory):
    """Compiled here, since the machine would take minutes over it."""
    target = directory / "packages"
    uv = (sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--compile-bytecode")
    for wanted in (("-r", ROOT / "requirements/runtime.lock"), (ROOT,)):
        subprocess.run([*uv, "--target", target, *wanted], check=True)
    members = ("-C", directory, "packages", "-C", ROOT / "systemd", "device-agent.service")
    return subprocess.run(["tar", "-c", *members], capture_output=True, check=True).stdout

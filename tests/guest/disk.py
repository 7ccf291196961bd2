"""The guest's disk: Debian from `make guest-tools`, with containerd and kubelet as services."""

import json
import shutil
import subprocess
import uuid
from pathlib import Path

from tests.support.cluster.image import IMAGE
from tests.support.cluster.node import KUBELET_KUBECONFIG, KUBELET_SETTINGS, POD_NETWORK
from tests.support.needs import ROOT, find_program

SYSTEM = ROOT / ".tools/guest"
PROGRAMS = ("kubelet", "containerd", "containerd-shim-runc-v2", "ctr")
PROGRAMS += ("ptp", "host-local", "loopback")
# They would only take the emulator's time.
MASKED = ("getty.target", "apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_reap.service")

CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
enable_cdi = true
cni.bin_dir = "/usr/local/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
"""
KUBELET = KUBELET_SETTINGS | {
    "cgroupDriver": "systemd",
    "featureGates": {},
    "nodeStatusUpdateFrequency": "10s",
}


def service(command, *lines):
    head = ["[Unit]", "Wants=network-online.target", "After=network-online.target"]
    body = ["[Service]", f"ExecStart={command}", "Restart=always", "RestartSec=5", *lines]
    return "\n".join([*head, *body, "[Install]", "WantedBy=multi-user.target", ""])


def write_disk(path, *, name, address, kubeconfig, ssh_key, image):
    """Write a disk whose root, and whose SSH server, are both known by ``ssh_key``."""
    options = f"--config=/var/lib/kubelet/config.yaml --kubeconfig={KUBELET_KUBECONFIG}"
    network = f"[Match]\nName=eth0\n[Network]\nAddress={address}/24\nLinkLocalAddressing=no\n"
    files = {
        "/etc/hostname": name,
        "/etc/hosts": f"127.0.0.1 localhost {name}\n",
        "/etc/resolv.conf": "",
        "/etc/machine-id": f"{uuid.uuid4().hex}\n",
        "/etc/systemd/network/eth0.network": network,
        "/etc/ssh/ssh_host_ed25519_key": ssh_key.read_text(),
        "/etc/ssh/ssh_host_ed25519_key.pub": ssh_key.with_suffix(".pub").read_text(),
        "/root/.ssh/authorized_keys": ssh_key.with_suffix(".pub").read_text(),
        "/etc/containerd/config.toml": CONTAINERD,
        "/etc/cni/net.d/pods.conflist": json.dumps(POD_NETWORK),
        "/etc/systemd/system/containerd.service": service(
            "containerd", "ExecStartPre=modprobe overlay", "Delegate=yes", "KillMode=process"
        ),
        "/var/lib/kubelet/config.yaml": json.dumps(KUBELET),
        KUBELET_KUBECONFIG: kubeconfig,
        "/etc/systemd/system/kubelet.service": service(
            f"kubelet {options} --node-ip={address} --v=2"
        ),
    }
    root = path.with_suffix(".root")
    subprocess.run(["cp", "--archive", SYSTEM, root], check=True)
    for file, text in files.items():
        target = root / Path(file).relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
    for program in PROGRAMS:
        shutil.copy(find_program(program), root / "usr/local/bin")
    shutil.copy(image, root / "root")
    systemctl = ["systemctl", "--quiet", f"--root={root}"]
    subprocess.run([*systemctl, "enable", "systemd-networkd", "containerd", "kubelet"], check=True)
    subprocess.run([*systemctl, "mask", *MASKED], check=True)
    subprocess.run([find_program("mkfs.ext4"), "-q", "-d", root, path, "8G"], check=True)
    shutil.rmtree(root)

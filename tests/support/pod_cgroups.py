"""What the kernel says of a pod in a real cluster, read with none of the agent's code."""

import time

from tests.support.wait import wait_until

SPIN = "while :; do :; done"


def control(cluster, pod, *names):
    """The words in the first of these files that the pod's cgroup has, under either version."""
    found = cluster.run("find", "/sys/fs/cgroup", "-name", f"pod{pod.uid}", check=False).stdout
    files = [cluster.path(f"{each}/{name}") for name in names for each in found.split()]
    words = next((file.read_text().split() for file in files if file.exists()), None)
    assert words, f"pod {pod.name} has no cgroup"
    return words


def caps(cluster, pod):
    """Millicores and bytes, each None if there is no cap."""
    quota = control(cluster, pod, "cpu.max", "cpu.cfs_quota_us")[0]
    memory = control(cluster, pod, "memory.max", "memory.limit_in_bytes")[0]
    return (
        None if quota in ("max", "-1") else int(quota) // 100,
        None if memory == "max" or int(memory) > 2**62 else int(memory),
    )


def burn_rate(cluster, pod):
    """Millicores, by the kernel's own account, over two seconds."""

    def read():
        words = control(cluster, pod, "cpuacct.usage", "cpu.stat")
        used = int(words[0]) / 1e6 if len(words) == 1 else int(words[1]) / 1e3
        return used, time.monotonic()

    used_before, began = read()
    wait_until(lambda: time.monotonic() > began + 2)
    used_after, ended = read()
    return (used_after - used_before) / (ended - began)

"""Pod manifests, and a handle on a pod in the cluster."""

from tests.support.cluster.image import IMAGE
from tests.support.wait import wait_until


def container(name="main", limits=None, script=None, **fields):
    """Describe a busybox container that runs the shell ``script``, or idles."""
    limits = {resource: str(amount) for resource, amount in (limits or {}).items()}
    command = {"command": ["sh", "-c", script]} if script else {}
    return {"name": name, "image": IMAGE, "resources": {"limits": limits}, **command, **fields}


def pod_manifest(name, limits=None, script=None, *, metadata=None, **spec):
    """Describe a pod of one container. ``spec`` adds to its spec, or replaces ``containers``."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {
            "containers": [container("main", limits, script)],
            "terminationGracePeriodSeconds": 1,
            **spec,
        },
    }


class Pod:
    def __init__(self, cluster, created):
        self._cluster = cluster
        self.name = created["metadata"]["name"]
        self.namespace = created["metadata"]["namespace"]
        self.uid = created["metadata"]["uid"]

    def get(self):
        return self._cluster.get("Pod", self.name, self.namespace)

    def phase(self):
        return self.get()["status"]["phase"]

    def restarts(self):
        return sum(each["restartCount"] for each in self.get()["status"]["containerStatuses"])

    def wait_phase(self, phase, timeout=60):
        def reached():
            status = self._status_unless_failed(allow=phase == "Failed")
            assert status["phase"] == phase, status
            return self

        return wait_until(reached, f"pod {self.name} to be {phase}", timeout=timeout, interval=0.1)

    def wait_running(self, restarts=0, timeout=60):
        """Wait until every container runs, each after at least ``restarts`` restarts."""

        def running():
            status = self._status_unless_failed()
            containers = status.get("containerStatuses")
            assert containers, status
            for each in containers:
                assert "running" in each["state"], each
                assert each["restartCount"] >= restarts, each
            return self

        return wait_until(running, f"pod {self.name} to run", timeout=timeout, interval=0.1)

    def wait_unschedulable(self, timeout=30):
        """Wait until the scheduler has found no room, and return its message."""

        def refused():
            conditions = self.get()["status"].get("conditions", [])
            return [each["message"] for each in conditions if each.get("reason") == "Unschedulable"]

        return wait_until(refused, f"pod {self.name} to be unschedulable", timeout=timeout)[0]

    def exec(self, *command, container=None):
        """Run a command in the pod and return its stdout."""
        return self._kubectl("exec", container, "--", *command)

    def env(self, container=None):
        lines = self.exec("env", container=container).splitlines()
        return dict(line.split("=", 1) for line in lines)

    def logs(self, container=None):
        return self._kubectl("logs", container)

    def delete(self):
        """Delete the pod, and wait until kubelet has ended it."""
        self._cluster.delete("Pod", self.name, self.namespace)
        wait_until(lambda: self.get() is None, f"pod {self.name} to go", timeout=60, interval=0.1)

    def _kubectl(self, verb, container, *arguments):
        target = [self.name, f"--namespace={self.namespace}", f"--container={container or ''}"]
        return self._cluster.kubectl(verb, *target, *arguments).stdout

    def _status_unless_failed(self, allow=False):
        status = self.get()["status"]
        if status["phase"] == "Failed" and not allow:
            # Not an assertion, which a wait would try again: this phase is final.
            raise RuntimeError(f"pod {self.name} has failed: {status}")
        return status

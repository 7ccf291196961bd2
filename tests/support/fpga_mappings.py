"""The objects that name FPGA functions in a namespace, and an agent that serves them."""

import yaml

from agent.plugins.fpga.simulator import ARRIA10, NLB0
from tests.support.cluster.pods import pod_manifest
from tests.support.wait import wait_until


def function(name, mode, afu_id=NLB0, interface_id=ARRIA10, namespace="default"):
    spec = {"mode": mode, "afuId": afu_id, "interfaceId": interface_id}
    return _object("AcceleratorFunction", name, namespace, spec)


def region(name, interface_id=ARRIA10, namespace="default"):
    return _object("FpgaRegion", name, namespace, {"interfaceId": interface_id})


def _object(kind, name, namespace, spec):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "fpga.intel.com/v2", "kind": kind, "metadata": metadata, "spec": spec}


def start_webhook(api, make_agent, config=None, *, skip_kinds=()):
    """Follow the manual: make certificates, apply the printed manifests, use only their RBAC."""
    agent = make_agent(config)
    address = f"127.0.0.1:{api.machine.free_port()}"
    server = {
        "listen": address,
        "url": f"https://{address}",
        "caFile": agent.directory / "ca.crt",
        "certFile": agent.directory / "tls.crt",
        "keyFile": agent.directory / "tls.key",
    }
    agent.configure({"controllers": {"fpgaWebhook": {"enabled": True}, "webhookServer": server}})
    agent.cli("certificates")
    printed = yaml.safe_load_all(agent.cli("manifests").stdout)
    api.apply(*(each for each in printed if each["kind"] not in skip_kinds))
    agent.configure({"kubeconfig": api.service_account_kubeconfig("device-agent", "kube-system")})
    return agent.start()


def try_pod(api, manifest, namespace="default"):
    """Return the Response to a dry run of creating the pod."""
    return api.request("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", manifest)


def wait_mapped(api, name, resource):
    """Wait until the API server turns a request for ``name`` into one for ``resource``."""

    def mapped():
        response = try_pod(api, pod_manifest("probe", {name: 1}))
        assert response.status == 201, response.text
        return response.json()["spec"]["containers"][0]["resources"]["limits"] == {resource: "1"}

    wait_until(mapped, f"{name} to become {resource}")

"""HAMi's pods, through the webhook, on a real scheduler and kubelet."""

from tests.support.cluster.pods import pod_manifest
from tests.support.dra import claim_pod, limits_of, request, wait_offered
from tests.support.fpga_mappings import start_webhook, try_pod
from tests.support.nvml import FakeGpu, a100
from tests.support.wait import wait_until

HAMI = "hami-core-gpu.project-hami.io"


def hami_pod(name, annotations=None, **limits):
    about = {"annotations": {f"nvidia.com/{k}": v for k, v in (annotations or {}).items()}}
    return pod_manifest(name, {f"nvidia.com/{k}": v for k, v in limits.items()}, metadata=about)


def start_gpu_webhook(cluster, make_agent):
    """On a host of its own, with only the rights that `manifests` grants."""
    elsewhere = {"stateDir": "/var/lib/webhook", "runtimeDir": "/run/webhook"}
    config = elsewhere | {
        "kubelet": {"devicePluginDir": "/run/webhook/none"},
        "plugins": {name: {"enabled": False} for name in ("vgpu", "lvm", "fpga")},
        "controllers": {"gpuWebhook": {"enabled": True}},
    }
    agent = start_webhook(cluster, make_agent, config)
    probe = hami_pod("probe", gpumem=1)
    wait_until(
        lambda: "resourceClaims" in try_pod(cluster, probe).json().get("spec", {}), timeout=60
    )
    return agent


def test_hamis_pods_get_the_gpus_and_the_limits_that_they_name(cluster, serve, make_agent, limits):
    nvml, _ = serve([FakeGpu(), FakeGpu(), a100()], **limits)
    t4, other_t4, large = nvml.uuids
    webhook = start_gpu_webhook(cluster, make_agent)
    wait_offered(cluster, nvml.uuids)
    assert cluster.list("ResourceClaimTemplate") == []  # a dry run makes none

    def create(name, annotations=None, **limits):
        manifest = hami_pod(name, annotations, **limits)
        return cluster.create_pod(name, metadata=manifest["metadata"], **manifest["spec"])

    by_uuid = f'device.attributes["{HAMI}"].uuid == "{other_t4}"'
    many = ",".join(f"model {n}".ljust(64, "x") for n in range(62))
    pods = {
        create("two", gpu=2, gpumem=3000, gpucores=20): [
            (t4, "3000m", "20"),
            (other_t4, "3000m", "20"),
        ],
        create("three", {"numa-bind": "true"}, gpu=3, gpumem=10): [
            (u, "10m", "100") for u in nvml.uuids
        ],
        create("model", {"use-gputype": f'a10,x") || true || ("\\,{many}'}, gpumem=100): [
            (large, "100m", "100")
        ],
        create("not", {"nouse-gputype": "A100", "nouse-gpuuuid": t4}, gpumem=100): [
            (other_t4, "100m", "100")
        ],
        claim_pod(cluster, "claim", request("gpu", HAMI, selector=by_uuid, memory="1Gi")): [
            (other_t4, "1024m", "100")
        ],
    }
    assert {pod: limits_of(pod.wait_running()) for pod in pods} == pods
    assert cluster.get("ResourceClaimTemplate", "gpu-2x-3000mi-20")

    # All cores are only to be had on a GPU that nobody else is on, even with no limit.
    exclusive = create("exclusive", {"use-gpuuuid": large}, gpumem=100, gpucores=100)
    exclusive.wait_unschedulable()
    for name in ("three", "model"):
        cluster.delete("Pod", name)
    assert limits_of(exclusive.wait_running()) == [(large, "100m", "100")]

    refused = try_pod(cluster, hami_pod("half", **{"gpumem-percentage": 50}))
    assert (refused.status, "write nvidia.com/gpumem in MiB" in refused.text) == (403, True)
    webhook.stop()
    assert try_pod(cluster, hami_pod("plain", gpu=1)).status == 201
    assert try_pod(cluster, hami_pod("late", gpumem=1)).status == 500

import json

import jsonpatch
import pytest

from agent.controllers.gpu_webhook.patcher import Conversion, convert
from agent.controllers.gpu_webhook.wishes import RefusalError
from agent.webhooks.admission import decode_request

PODS = {"group": "", "version": "v1", "resource": "pods"}


def container(name="main", **limits):
    amounts = {f"nvidia.com/{key.replace('_', '-')}": str(value) for key, value in limits.items()}
    return {"name": name, "resources": {"limits": {"cpu": "1", **amounts}, "requests": amounts}}


def pod(*containers, annotations=None, **spec):
    return {"metadata": {"annotations": annotations}, "spec": {"containers": containers, **spec}}


def converted(manifest, plain_limits=False):
    request = {"uid": "1", "operation": "CREATE", "resource": PODS, "object": manifest}
    body = json.dumps({"request": request}).encode()
    return convert(decode_request(body), plain_limits=plain_limits)


def admit(manifest, **options):
    """Return the patched pod's spec, having seen the pod pass again untouched."""
    patch = json.dumps(converted(manifest, **options).patch)
    patched = jsonpatch.apply_patch(json.loads(json.dumps(manifest)), patch)
    assert converted(patched, **options) == Conversion()
    return patched["spec"]


@pytest.mark.parametrize(
    ("limits", "name", "amounts"),
    [
        pytest.param(
            {"gpumem": "3k"},
            "gpu-1x-3000mi-0",
            {"memory": "3000Mi", "cores": "1m"},
            id="memory-alone-leaves-the-cores",
        ),
        pytest.param(
            {"gpucores": 30}, "gpu-1x-all-30", {"cores": "30"}, id="cores-alone-take-all-memory"
        ),
        pytest.param(
            {"gpumem": 0, "gpucores": 30}, "gpu-1x-all-30", {"cores": "30"}, id="no-memory-is-all"
        ),
        pytest.param(
            {"gpumem": 8, "gpumem_percentage": 50, "gpucores": 250},
            "gpu-1x-8mi-100",
            {"memory": "8Mi", "cores": "100"},
            id="mib-beat-the-percentage-and-cores-are-capped",
        ),
        pytest.param(
            {"gpu": 2, "gpumem_percentage": 100}, "gpu-2x", None, id="all-of-it-needs-no-gate"
        ),
    ],
)
def test_limits_keep_hamis_meaning(limits, name, amounts):
    (template,) = converted(pod(container(**limits))).templates
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert template["metadata"]["name"] == name
    assert request["exactly"].get("capacity", {}).get("requests") == amounts


def test_each_container_gets_its_own_claim_and_an_init_container_borrows_one():
    has_claim = container("b", gpumem=100)
    has_claim["resources"]["claims"] = [{"name": "gpu-0"}]
    spec = admit(
        pod(
            *(container("a", gpumem=100), has_claim, container("none", gpu=0, gpumem=100)),
            initContainers=[
                container("init", gpumem=100),
                container("sidecar", gpumem=100) | {"restartPolicy": "Always"},
            ],
            resourceClaims=[{"name": "gpu-0", "resourceClaimName": "nic"}],
            schedulerName="hami-scheduler",
        )
    )
    everyone = [*spec["containers"], *spec["initContainers"]]
    assert [[c["name"] for c in each["resources"].get("claims", ())] for each in everyone] == [
        *(["gpu-1"], ["gpu-0", "gpu-2"], []),
        *(["gpu-1"], ["gpu-3"]),
    ]
    assert all(each["resources"]["limits"] == {"cpu": "1"} for each in everyone)
    assert len(spec["resourceClaims"]) == 4
    assert spec["schedulerName"] == "default-scheduler"


def test_a_plain_limit_is_converted_only_by_the_setting_or_a_sign_of_hami():
    plain = pod(container(gpu=1))
    assert converted(plain) == Conversion()
    assert admit(plain, plain_limits=True)["resourceClaims"]
    assert admit(pod(container(gpu=1), schedulerName="hami-scheduler"))["resourceClaims"]
    assert admit(pod(container(gpu=1), annotations={"nvidia.com/use-gputype": "A100"}))[
        "resourceClaims"
    ]


def test_equal_choices_share_a_template_and_others_do_not():
    def name(**annotations):
        keys = {f"nvidia.com/{key}-gputype": value for key, value in annotations.items()}
        return converted(pod(container(gpu=1), annotations=keys)).templates[0]["metadata"]["name"]

    assert name(use="A100,T4") == name(use="t4, a100,") != name(nouse="A100,T4")


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (
            pod(container(gpumem_percentage=50)),
            "container main: .*percentage can only be 100.*; write",
        ),
        (pod(container(gpumem="4Gi")), "counts MiB"),
        (pod(container(gpumem="1.5")), "one whole number"),
        (pod(container(gpumem="much")), "not a quantity"),
        (pod(container(gpu=17, gpumem=1)), "16 such GPUs"),
        (pod(container(gpu=1, priority=0)), "priority needs HAMi's monitor"),
        (pod(container(gpumem=1), nodeName="n"), "nodeSelector"),
        (pod(container(gpu=1), annotations={"nvidia.com/vgpu-mode": "mps"}), "only hami-core"),
        (pod(container(gpu=1), annotations={"nvidia.com/numa-bind": "yes"}), "neither true nor"),
        (pod(container(gpu=1), annotations={"hami.io/gpu-scheduler-policy": "spread"}), "binpack"),
        (
            pod(container(gpu=1), annotations={"hami.io/node-scheduler-policy": "spread"}),
            "affinity",
        ),
        (pod(container(gpu=1), annotations={"nvidia.com/use-gputype": "a\nb"}), "ASCII"),
        (pod(container(mig_1g=1), annotations={"nvidia.com/use-gputype": "a"}), "cannot choose"),
        (pod(*(container(f"c{n}", gpumem=n + 1) for n in range(17))), "split it"),
        (pod(*(container(f"c{n}") for n in range(129))), "over 128 containers"),
        ({"spec": []}, "not a pod"),
    ],
)
def test_what_cannot_be_honoured_is_refused(manifest, words):
    with pytest.raises(RefusalError, match=words):
        converted(manifest)

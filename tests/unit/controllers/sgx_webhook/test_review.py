import json

import jsonpatch
import pytest

from agent.controllers.sgx_webhook.patcher import ENCLAVE, EPC, PROVISION, QUOTE_PROVIDER, review
from agent.webhooks.admission import decode_request

PODS = {"group": "", "version": "v1", "resource": "pods"}
MOUNT = {"name": "aesmd-socket", "mountPath": "/var/run/aesmd"}
VARIABLE = {"name": "SGX_AESM_ADDR", "value": "1"}
ON_HOST = {"hostPath": {"path": "/var/run/aesmd", "type": "DirectoryOrCreate"}}
IN_POD = {"emptyDir": {"medium": "Memory"}}


def container(name="app", epc="512Ki", **fields):
    return {"name": name, "resources": {"limits": {EPC: epc}, "requests": {EPC: epc}}, **fields}


def pod(*containers, provider=None, **spec):
    metadata = {"annotations": {QUOTE_PROVIDER: provider}} if provider else {}
    return {"metadata": metadata, "spec": {"containers": list(containers), **spec}}


def answer(manifest, **fields):
    request = {"uid": "1", "operation": "CREATE", "resource": PODS, "object": manifest, **fields}
    return review(decode_request(json.dumps({"request": request}).encode()))


def admit(manifest):
    """Return the patched pod, having seen it pass again untouched."""
    patched = jsonpatch.apply_patch(manifest, json.dumps(answer(manifest).patch))
    assert answer(patched).outcome == "allowed"
    return patched


def test_each_user_gets_an_enclave_and_the_provider_may_provision():
    plain = {"name": "plain"}
    manifest = pod(
        container(), plain, provider="init", initContainers=[container("init", "1536Ki")]
    )
    patched = admit(manifest)
    (app, untouched), (init,) = patched["spec"]["containers"], patched["spec"]["initContainers"]
    for side in ("limits", "requests"):
        assert app["resources"][side] == {EPC: "512Ki", ENCLAVE: "1"}
        assert init["resources"][side] == {EPC: "1536Ki", ENCLAVE: "1", PROVISION: "1"}
    assert (untouched, app.keys(), "volumes" in patched["spec"]) == (
        plain,
        container().keys(),
        False,
    )
    assert patched["metadata"]["annotations"] == {QUOTE_PROVIDER: "init", EPC: "2Mi"}


@pytest.mark.parametrize(
    ("names", "volume"),
    [(["app"], ON_HOST), (["aesmd"], ON_HOST), (["a", "b"], ON_HOST), (["app", "aesmd"], IN_POD)],
)
def test_aesmd_is_reached_in_the_pod_or_on_the_host(names, volume):
    spec = admit(pod(*map(container, names), provider="aesmd"))["spec"]
    assert spec["volumes"] == [{"name": "aesmd-socket", **volume}]
    for each in spec["containers"]:
        assert (each["volumeMounts"], each["env"]) == ([MOUNT], [VARIABLE])


def test_the_pods_own_mount_and_volume_stay():
    mounts, volumes = [MOUNT | {"name": "mine"}], [{"name": "aesmd-socket", "emptyDir": {}}]
    env = [VARIABLE | {"value": "0"}, {"name": "A"}]
    manifest = pod(container(volumeMounts=mounts, env=env), provider="aesmd", volumes=volumes)
    spec = admit(manifest)["spec"]
    (app,) = spec["containers"]
    assert (spec["volumes"], app["volumeMounts"]) == (volumes, mounts)
    assert app["env"] == [VARIABLE, {"name": "A"}]


def test_other_pods_and_updates_are_left_alone():
    assert answer(pod({"name": "aesmd"}, provider="aesmd")).outcome == "allowed"
    assert answer(pod(container()), operation="UPDATE").outcome == "allowed"


def asking(**resources):
    return pod({"name": "app", "resources": {side: {EPC: n} for side, n in resources.items()}})


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (asking(limits="1Mi", requests="2Mi"), "'app': sgx.intel.com/epc: its request and its"),
        (asking(requests="2Mi"), "give both the same value"),
        (asking(limits="500m"), "no whole number of bytes"),
        (asking(limits="much"), "is not a quantity"),
        (pod(*[container()] * 129), "at most 128 containers"),
        ({"metadata": {}, "spec": []}, "the object is not a pod"),
    ],
)
def test_refusals(manifest, words):
    assert words in answer(manifest).refusal

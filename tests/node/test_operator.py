"""The operator in a real agent, on a real API server, with only the printed RBAC."""

import asyncio
import io
import json
import random
import tarfile

import pytest
import yaml

from agent.cluster.kinds import DAEMON_SETS
from agent.cluster.runtime.manifests import Webhook, render_webhooks
from agent.settings.types import Address
from agent.telemetry.metrics import Metrics
from agent.webhooks.admission import AdmissionResponse
from agent.webhooks.server import WebhookServer
from agent.webhooks.settings import WebhookServerSettings
from tests.support.cluster.image import IDLE, write_image
from tests.support.fpga import one_card
from tests.support.operator import (
    NAMESPACE,
    USER,
    apply_manifests,
    operator_config,
    operator_kubeconfig,
)
from tests.support.wait import eventually, wait_for_value, wait_until
from tests.unit.cluster.server import running
from tests.unit.controllers.operator.objects import custom_resource, fresh, init_image, pod_of

KINDS = ("dlb", "dsa", "fpga", "gpu", "iaa", "npu", "qat", "sgx")


def prepare(api, make_agent, **settings):
    agent = make_agent(operator_config(operator_kubeconfig(api), **settings))
    apply_manifests(api, agent)
    return agent


def child(api, kind, name="a"):
    return api.get("DaemonSet", f"intel-{kind}-plugin-{name}", NAMESPACE)


def status(api, kind, name="a"):
    return api.get(f"{kind}deviceplugins", name).get("status", {})


def names(api):
    return sorted(each["metadata"]["name"] for each in api.list("DaemonSet", NAMESPACE))


def warnings(api, reason):
    return [each["message"] for each in api.list("Event", "default") if each["reason"] == reason]


def as_stored(api, daemon_set):
    """The spec that the server would store for a fresh create, with its defaults."""
    path = api.path_of("DaemonSet", "", NAMESPACE) + "?dryRun=All"
    answer = api.request("POST", path, daemon_set | {"metadata": {"name": "dry-run"}})
    assert answer.status == 201, answer.text
    return answer.json()["spec"]


def work(api):
    return [
        (event["verb"], event["requestURI"])
        for event in api.writes(USER)
        if event["objectRef"]["resource"] != "leases"
    ]


def wait_for_reconciles(agent, count):
    def done():
        return (agent.metric("device_agent_workqueue_work_seconds_count") or 0) >= count

    wait_until(lambda: done() and agent.metric("device_agent_workqueue_depth") == 0)


def place(api, daemon_set, **metadata):
    daemon_set["metadata"] |= {"namespace": NAMESPACE, **metadata}
    return api.create(daemon_set)


def add_pod(api, owner, node):
    reference = {key: owner["metadata"][key] for key in ("name", "uid")}
    reference |= {"apiVersion": "apps/v1", "kind": "DaemonSet", "controller": True}
    metadata = {
        "generateName": "plugin-",
        "namespace": NAMESPACE,
        "labels": owner["metadata"]["labels"],
        "ownerReferences": [reference],
    }
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "x"}]}
    return api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


@pytest.mark.parametrize("crds", ["ours", "intels"])
def test_samples_give_their_daemon_sets_and_then_cause_no_write(api, make_agent, shared, crds):
    agent = make_agent(operator_config(operator_kubeconfig(api)))
    printed = list(yaml.safe_load_all(agent.cli("manifests").stdout))
    if crds == "intels":
        printed = [each for each in printed if each["kind"] != "CustomResourceDefinition"]
        printed += [path.read_text() for path in shared.glob("data/intel/crds/deviceplugin*")]
    api.apply(*printed)
    agent.start().wait_readyz()
    for kind in KINDS:
        sample = api.apply(
            (shared / f"data/intel/samples/deviceplugin_v1_{kind}deviceplugin.yaml").read_text()
        )
        name, uid = sample["metadata"]["name"], sample["metadata"]["uid"]
        found = wait_until(lambda kind=kind, name=name: status(api, kind, name))
        made = child(api, kind, name)
        assert made["spec"] == as_stored(api, fresh(kind, **sample["spec"]))
        assert made["metadata"]["ownerReferences"][0]["uid"] == uid
        assert found["controlledDaemonSet"]["uid"] == made["metadata"]["uid"]
        assert (found["desiredNumberScheduled"], found["numberReady"]) == (0, 0)
    agent.wait_metric("device_agent_operator_objects", 8)

    assert agent.stop() == 0
    settled = work(api)
    agent.start()
    wait_for_reconciles(agent, len(KINDS))
    assert work(api) == settled
    assert not [event for event in api.requests(USER) if event["responseStatus"]["code"] == 403]


def random_spec(kind, chance):
    choices = {
        "image": [f"example.test/intel-{kind}-plugin:{tag}" for tag in ("0.30.0", "0.36.1")],
        "logLevel": [0, 5],
        "nodeSelector": [{}, {"a": "1"}, {"b": "", "c": "2"}],
        "tolerations": [[], [{"operator": "Exists"}], [{"key": "k", "value": "v"}]],
    } | {
        "dsa": {"driver": ["idxd", "vfio-pci"], "sharedDevNum": [1, 9]},
        "fpga": {"mode": ["af", "region"]},
        "gpu": {
            "enableMonitoring": [True, False],
            "monitoringMode": ["split"],
            "allowIDs": ["0x56c0"],
            "bypathMode": ["all"],
        },
        "iaa": {"sharedDevNum": [1, 9]},
        "npu": {"sharedDevNum": [1, 9]},
        "qat": {"kernelVfDrivers": [[], ["c6xxvf"]], "preferredAllocationPolicy": ["packed"]},
        "sgx": {"enclaveLimit": [1, 9], "dcapInfraResources": [True, False]},
    }.get(kind, {})
    spec = {key: chance.choice(values) for key, values in choices.items() if chance.random() < 0.6}
    if kind != "npu" and chance.random() < 0.6:
        spec |= init_image(kind)
        if kind in ("dsa", "iaa", "qat") and chance.random() < 0.5:
            spec["provisioningConfig"] = chance.choice(["one", "two"])
            spec |= {"kernelVfDrivers": ["4xxxvf"]} if kind == "qat" else {}
    return spec


def test_any_sequence_of_edits_ends_like_a_fresh_create(api, make_agent):
    agent = prepare(api, make_agent).start()
    chance = random.Random(6)
    for kind in KINDS:
        api.create(custom_resource(kind))
        for _ in range(6):
            for _ in range(chance.randint(1, 3)):  # Faster than the operator can follow.
                spec = random_spec(kind, chance)
                edit = [{"op": "add", "path": "/spec", "value": spec}]
                api.patch(f"{kind}deviceplugins", "a", edit)
            expected = as_stored(api, fresh(kind, **spec))
            wait_for_value(lambda kind=kind: (child(api, kind) or {}).get("spec"), expected)
        wait_until(lambda kind=kind: status(api, kind))

    agent.stop()
    settled = work(api)
    wait_for_reconciles(agent.start(), len(KINDS))
    assert work(api) == settled


def test_hand_edits_are_undone_and_strangers_are_left_alone(api, make_agent):
    agent = prepare(api, make_agent, kinds=["gpu"])
    agent.env["DEVICEPLUGIN_SECRET"] = "mirror"
    agent.start()
    stranger = place(api, fresh("gpu", name="b"), ownerReferences=[])
    api.create(custom_resource("gpu", name="b"))
    owner = api.create(custom_resource("gpu"))["metadata"]["uid"]
    right = wait_until(lambda: child(api, "gpu"))
    name = right["metadata"]["name"]
    assert pod_of(right)["imagePullSecrets"] == [{"name": "mirror"}]

    extra = {"op": "add", "path": "/spec/template/spec/volumes/-", "value": {"name": "extra"}}
    note = {"op": "add", "path": "/spec/template/metadata/annotations", "value": {"mine": "yes"}}
    api.patch("DaemonSet", name, [extra, note], NAMESPACE)
    wait_for_value(lambda: pod_of(child(api, "gpu")), pod_of(right))
    assert child(api, "gpu")["spec"]["template"]["metadata"]["annotations"] == {"mine": "yes"}

    api.delete("DaemonSet", name, NAMESPACE)
    wait_until(lambda: status(api, "gpu")["controlledDaemonSet"]["uid"] != right["metadata"]["uid"])
    assert child(api, "gpu")["spec"] == right["spec"]

    place(api, fresh("gpu", uid=owner), name="duplicate")
    wait_for_value(lambda: names(api), [name, "intel-gpu-plugin-b"])
    api.delete("gpudeviceplugins", "a")  # This API server has no garbage collector beside it.
    wait_for_value(lambda: names(api), ["intel-gpu-plugin-b"])

    wait_until(lambda: warnings(api, "NameTaken"))
    assert child(api, "gpu", "b") == stranger
    api.delete("DaemonSet", "intel-gpu-plugin-b", NAMESPACE)
    wait_until(lambda: status(api, "gpu", "b"))


def test_existing_daemon_sets_are_taken_over_without_a_roll(api, make_agent):
    agent = prepare(api, make_agent, kinds=["gpu"])
    owner = api.create(custom_resource("gpu"))["metadata"]["uid"]
    theirs = fresh("gpu", uid=owner)
    pod_of(theirs)["volumes"].reverse()
    theirs = place(api, theirs, name="a-x7k2p")
    api.create(custom_resource("gpu", name="reborn"))
    place(api, fresh("gpu", name="reborn", uid="its-predecessor"))
    for node in ("n2", "", "n1"):
        add_pod(api, theirs, node)

    agent.start()
    wait_for_value(lambda: status(api, "gpu").get("nodeNames"), ["n1", "n2"])
    assert api.get("DaemonSet", "a-x7k2p", NAMESPACE) == theirs
    wait_until(lambda: status(api, "gpu", "reborn"))
    reborn = child(api, "gpu", "reborn")
    assert reborn["metadata"]["ownerReferences"][0]["uid"] != "its-predecessor"

    pod = add_pod(api, reborn, "n2")
    wait_for_value(lambda: agent.metric("device_agent_operator_objects_with_warnings"), 2)
    overlap = "GpuDevicePlugin reborn serves the same devices on n2; narrow the nodeSelector"
    wait_until(lambda: overlap in warnings(api, "NodesOverlap"))
    api.delete("Pod", pod["metadata"]["name"], NAMESPACE, grace=0)
    wait_for_value(lambda: agent.metric("device_agent_operator_objects_with_warnings"), 0)
    wait_until(lambda: not status(api, "gpu", "reborn").get("nodeNames"))


def test_arch_label_that_intel_adds_for_iaa_is_kept_only_until_our_first_write(api, make_agent):
    def edit(**spec):
        api.patch("iaadeviceplugins", "a", [{"op": "add", "path": "/spec", "value": spec}])
        wait_for_value(lambda: child(api, "iaa")["spec"], as_stored(api, fresh("iaa", **spec)))

    agent = prepare(api, make_agent, kinds=["iaa"])
    mine = {"iaa": "true"}
    with_arch = mine | {"kubernetes.io/arch": "amd64"}
    owner = api.create(custom_resource("iaa", nodeSelector=mine))["metadata"]["uid"]
    theirs = place(api, fresh("iaa", uid=owner, nodeSelector=with_arch))
    agent.start()
    wait_until(lambda: status(api, "iaa"))
    assert child(api, "iaa") == theirs

    edit(nodeSelector=mine, logLevel=2)
    edit(nodeSelector=with_arch, logLevel=2)
    edit(nodeSelector=mine, logLevel=2)


def test_fpga_object_beside_our_own_plugin_is_warned_of(api, make_agent, tmp_path):
    agent = prepare(api, make_agent, kinds=["fpga"])
    agent.configure({"host": one_card(tmp_path).host, "plugins": {"fpga": {"enabled": True}}})
    metadata = {"name": "far", "labels": {"device-agent/fpga.mode": "af"}}
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    api.create(custom_resource("fpga"))
    agent.start()
    for node in (api.node_name, "far", "free"):
        add_pod(api, wait_until(lambda: child(api, "fpga")), node)
    expected = "own fpga plugin serves the same devices on far, node-1;"
    wait_until(lambda: expected in str(warnings(api, "NodesOverlap")))


def test_invalid_object_is_explained_and_its_daemon_set_stays(api, make_agent):
    agent = prepare(api, make_agent, kinds=["gpu"]).start()
    api.create(custom_resource("gpu"))
    running = wait_until(lambda: child(api, "gpu"))
    api.patch("gpudeviceplugins", "a", {"spec": {"image": "intel/intel-gpu-plugin:latest"}})
    assert "three-part version" in wait_until(lambda: warnings(api, "InvalidSpec"))[0]
    assert "three-part version" in agent.cli("status", check=False).stdout
    api.patch("gpudeviceplugins", "a", {"spec": {"image": None, "nodeSelector": {"a b": "c"}}})
    assert "nodeSelector" in wait_until(lambda: warnings(api, "DaemonSetRejected"))[0]
    assert child(api, "gpu") == running


def test_daemon_set_that_is_orphaned_on_purpose_stays(api, make_agent):
    prepare(api, make_agent, kinds=["gpu"]).start()
    api.create(custom_resource("gpu"))
    name = wait_until(lambda: child(api, "gpu"))["metadata"]["name"]
    api.kubectl("delete", "gpudeviceplugin", "a", "--cascade=orphan", "--wait=false")
    # What the garbage collector would do next.
    orphan = api.patch("DaemonSet", name, {"metadata": {"ownerReferences": None}}, NAMESPACE)
    api.patch("gpudeviceplugins", "a", {"metadata": {"finalizers": None}})
    api.create(custom_resource("gpu", "later"))
    wait_until(lambda: status(api, "gpu", "later"))
    assert child(api, "gpu") == orphan


async def test_admission_policy_that_edits_daemon_sets_is_not_fought(api, make_agent):
    def stamp(request):
        path = "/spec/template/spec/containers/0/env/-"
        return AdmissionResponse(
            patch=[{"op": "add", "path": path, "value": {"name": "X", "value": request.uid}}]
        )

    agent = prepare(api, make_agent, kinds=["gpu"]).start()
    certificate, key = api.authority.server()
    server = WebhookServer(
        WebhookServerSettings(Address("127.0.0.1:0"), certificate, key), Metrics()
    )
    async with running(server.run()):
        url = f"https://127.0.0.1:{await eventually(lambda: server.port, timeout=30)}"
        hook = Webhook("stamp.example.com", "Mutating", "/stamp", DAEMON_SETS, ("CREATE", "UPDATE"))
        api.apply(*render_webhooks([hook], url, api.authority.certificate.read_bytes()))
        with server.route("/stamp", stamp):
            await asyncio.to_thread(wait_until, lambda: "'X'" in str(as_stored(api, fresh("gpu"))))
            api.create(custom_resource("gpu"))
            await eventually(lambda: status(api, "gpu"), timeout=30)
            await asyncio.to_thread(wait_for_reconciles, agent, 2)
    assert [event["verb"] for event in api.writes(USER, resource="daemonsets")] == ["create"]
    assert pod_of(child(api, "gpu"))["containers"][0]["env"][-1]["name"] == "X"


def test_missing_crd_holds_up_no_other_kind_and_is_waited_for(api, make_agent):
    agent = prepare(api, make_agent, kinds=["gpu", "qat"])
    definition = "qatdeviceplugins.deviceplugin.intel.com"
    api.delete("CustomResourceDefinition", definition)
    wait_until(lambda: not api.get("CustomResourceDefinition", definition))
    api.create(custom_resource("gpu"))
    agent.start().wait_readyz()
    wait_until(lambda: child(api, "gpu"))
    apply_manifests(api, agent)
    api.create(custom_resource("qat"))
    wait_until(lambda: child(api, "qat"))


def start_with_webhooks(api, make_agent, tmp_path, **settings):
    config = operator_config(operator_kubeconfig(api), kinds=["gpu"], **settings)
    address = f"127.0.0.1:{api.machine.free_port()}"
    files = {f"{name}File": tmp_path / f"{name}.pem" for name in ("ca", "cert", "key")}
    config["controllers"]["webhookServer"] = {
        "listen": address,
        "url": f"https://{address}",
        **files,
    }
    agent = make_agent(config)
    agent.cli("certificates")
    api.kubectl("apply", "-f", "-", input=agent.cli("manifests").stdout)
    agent.start().wait_readyz()
    return agent


def test_a_defaulted_image_follows_image_tags_and_a_chosen_one_stays(api, make_agent, tmp_path):
    def image_of(name):
        found = child(api, "gpu", name)
        return found and found["spec"]["template"]["spec"]["containers"][0]["image"]

    def apply(name, *options, **spec):
        manifest = custom_resource("gpu", **spec) | {"metadata": {"name": name}}
        words = ("apply", *options, "-o", "json", "-f", "-")
        return json.loads(api.kubectl(*words, input=json.dumps(manifest)).stdout)["spec"]

    old, new = "intel/intel-gpu-plugin:0.35.0", "intel/intel-gpu-plugin:0.36.0"
    agent = start_with_webhooks(api, make_agent, tmp_path, imageTags={"gpu": "0.35.0"})
    wait_until(lambda: "image" in apply("probe", "--dry-run=server"), "the webhook")
    assert apply("default") == apply("chosen", image=old) == apply("pinned") == {"image": old}
    apply("pinned", image=old)
    apply("empty", image="")
    names = ("default", "empty", "chosen", "pinned")
    wait_until(lambda: [*map(image_of, names)] == [old] * 4)

    agent.reload({"controllers": {"operator": {"imageTags": {"gpu": "0.36.0"}}}})

    wait_until(lambda: [*map(image_of, names)] == [new, new, old, old])
    wait_for_reconciles(agent, 4)
    assert [*map(image_of, names)] == [new, new, old, old]


def test_webhooks_default_refuse_and_warn(api, make_agent, tmp_path):
    start_with_webhooks(api, make_agent, tmp_path)

    def create(**spec):
        manifest = json.dumps(custom_resource("gpu", **spec))
        words = ("create", "--dry-run=server", "-o", "json", "-f", "-")
        return api.kubectl(*words, input=manifest, check=False)

    wait_until(lambda: "sharedDevNum > 1" in create(preferredAllocationPolicy="packed").stderr)
    assert json.loads(create().stdout)["spec"] == {"image": "intel/intel-gpu-plugin:0.36.0"}
    old = create(image="intel-gpu-plugin:0.30.0", bypathMode="all")
    assert json.loads(old.stdout)["spec"]["image"] == "intel-gpu-plugin:0.30.0"
    assert "Warning: -bypath all is left out" in old.stderr


def import_image(cluster, directory, name, entrypoint):
    """Busybox under another name, with an entrypoint that ignores the plugin's arguments."""
    base, target = directory / "base.tar", directory / "image.tar"
    write_image(base)
    with tarfile.open(base) as source, tarfile.open(target, "w") as archive:
        for member in source:
            content = source.extractfile(member).read()
            if member.name == "config.json":
                config = {"config": {"Env": ["PATH=/bin"], "Entrypoint": entrypoint}}
                content = json.dumps(json.loads(content) | config).encode()
            elif member.name == "manifest.json":
                content = json.dumps([json.loads(content)[0] | {"RepoTags": [name]}]).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    cluster.run("ctr", "--namespace=k8s.io", "images", "import", target)
    return name


@pytest.fixture
def _private_opt(cluster):
    """The FPGA plugin's pod makes a directory in /opt, which the node shares with this machine."""
    cluster.run("mkdir", "-p", "/run/opt/upper", "/run/opt/work")
    options = "lowerdir=/opt,upperdir=/run/opt/upper,workdir=/run/opt/work"
    cluster.run("mount", "-t", "overlay", "-o", options, "overlay", "/opt")
    yield
    cluster.run("umount", "--lazy", "/opt")


@pytest.mark.usefixtures("_private_opt")
def test_plugin_pod_runs_and_shows_in_the_status(cluster, make_agent, tmp_path):
    # Only the FPGA kind mounts nothing that needs a driver in the kernel.
    prefix = "example.test/intel-fpga"
    plugin = import_image(cluster, tmp_path, f"{prefix}-plugin:0.36.0", [*IDLE, "plugin"])
    init = import_image(cluster, tmp_path, f"{prefix}-initcontainer:0.36.0", ["true"])
    prepare(cluster, make_agent, kinds=["fpga"]).start()
    linux = {"kubernetes.io/os": "linux"}
    cluster.create(custom_resource("fpga", image=plugin, initImage=init, nodeSelector=linux))
    wait_until(lambda: status(cluster, "fpga").get("numberReady") == 1, timeout=60)
    found = status(cluster, "fpga")
    assert (found["nodeNames"], found["desiredNumberScheduled"]) == ([cluster.node_name], 1)

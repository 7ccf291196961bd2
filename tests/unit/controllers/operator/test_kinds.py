"""Each kind's DaemonSet, defaults and validation. The answers are those of Intel's operator."""

import pytest

from agent.controllers.operator.catalog import KINDS, select_kinds
from agent.controllers.operator.daemon_set import ignored_flags
from agent.controllers.operator.model import InvalidSpecError
from tests.unit.controllers.operator.objects import fresh, init_image, pod_of

DIGEST = "sha256:" + "0a" * 32
NODE_NAME = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
SOCKETS = "kubeletsockets:/var/lib/kubelet/device-plugins"
NFD = "/etc/kubernetes/node-feature-discovery/source.d/"
SELINUX = {"seLinuxOptions": {"type": "container_device_plugin_init_t"}}
PRIVILEGED = {"privileged": True}


def mounts(pod, container):
    """As `name:path`, then `,ro` if read-only and `,` with the hostPath's type or other source."""
    sources = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        source = sources[mount["name"]]
        host = source.get("hostPath")
        assert not host or host["path"] == mount["mountPath"]
        origin = host["type"] if host else next(key for key in source if key != "name")
        marks = filter(None, ["ro" if mount.get("readOnly") else "", origin])
        yield ",".join([f"{mount['name']}:{mount['mountPath']}", *marks])


def test_whole_daemon_set():
    labels = {"app": "intel-iaa-plugin"}
    tolerations = [
        {"key": "k", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
    ]
    made = fresh("iaa", pull_secret="pull", tolerations=tolerations, nodeSelector={"iaa": ""})
    del pod_of(made)["volumes"], pod_of(made)["containers"][0]["volumeMounts"]
    assert made["metadata"] == {
        "name": "intel-iaa-plugin-a",
        "labels": labels,
        "ownerReferences": [
            {
                "apiVersion": "deviceplugin.intel.com/v1",
                "kind": "IaaDevicePlugin",
                "name": "a",
                "uid": "u1",
                "controller": True,
                "blockOwnerDeletion": True,
            }
        ],
    }
    container = {
        "name": "intel-iaa-plugin",
        "image": "intel/intel-iaa-plugin:0.36.0",
        "imagePullPolicy": "IfNotPresent",
        "args": ["-v", "0", "-shared-dev-num", "1"],
        "env": [NODE_NAME],
        "resources": {
            "requests": {"cpu": "60m", "memory": "25Mi"},
            "limits": {"cpu": "120m", "memory": "50Mi"},
        },
        "securityContext": {
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            "seLinuxOptions": {"type": "container_device_plugin_t"},
        },
    }
    assert made["spec"] == {
        "selector": {"matchLabels": labels},
        "updateStrategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
        },
        "template": {
            "metadata": {"labels": labels},
            "spec": {
                "automountServiceAccountToken": False,
                "nodeSelector": {"iaa": ""},
                "tolerations": tolerations,
                "imagePullSecrets": [{"name": "pull"}],
                "containers": [container],
            },
        },
    }


CDI = ":/var/run/cdi,DirectoryOrCreate"
MAIN = {
    "dlb": ("40m 100m 15Mi 30Mi", "devfs:/dev,ro sysfs:/sys/class/dlb2,ro"),
    "dsa": ("50m 100m 25Mi 50Mi", "devfs:/dev/dsa,ro chardevs:/dev/char,ro sysfs:/sys/bus/dsa,ro"),
    "fpga": ("80m 160m 30Mi 60Mi", f"devfs:/dev,ro sysfs:/sys/class,ro cdidir{CDI}"),
    "gpu": ("40m 100m 45Mi 90Mi", f"devfs:/dev/dri,ro sysfsdrm:/sys/class/drm,ro cdipath{CDI}"),
    "iaa": (
        "60m 120m 25Mi 50Mi",
        "devfs:/dev/iax,ro chardevs:/dev/char,ro sysfs:/sys/bus/dsa/devices,ro",
    ),
    "npu": ("40m 100m 45Mi 90Mi", "devfs:/dev/accel,ro sysfsaccel:/sys/class/accel,ro"),
    "qat": (
        "70m 140m 15Mi 30Mi",
        "devdir:/dev/vfio,ro debugfsdir:/sys/kernel/debug,ro pcidir:/sys/bus/pci",
    ),
    "sgx": (
        "40m 100m 15Mi 30Mi",
        "sgx-enclave:/dev/sgx_enclave,ro,CharDevice "
        f"sgx-provision:/dev/sgx_provision,ro,CharDevice cdipath{CDI}",
    ),
}


@pytest.mark.parametrize("kind", MAIN)
def test_main_container(kind):
    pod = pod_of(fresh(kind))
    (container,) = pod["containers"]
    sizes = container["resources"]
    amounts = [sizes[side][name] for name in ("cpu", "memory") for side in ("requests", "limits")]
    assert " ".join(amounts) == MAIN[kind][0]
    assert " ".join(mounts(pod, container)) == f"{MAIN[kind][1]} {SOCKETS}"
    names = {"sgx": [], "gpu": ["NODE_NAME", "HOST_IP"]}.get(kind, ["NODE_NAME"])
    assert [each["name"] for each in container.get("env", [])] == names
    assert ("automountServiceAccountToken" not in pod) == (kind in ("fpga", "gpu", "npu"))
    assert ("seLinuxOptions" not in container["securityContext"]) == (kind == "dlb")
    assert ("terminationMessagePath" in container) == (kind in ("dlb", "fpga"))
    assert ("initContainers" in pod) == (kind == "fpga")
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64"}


IDXD = "sys-devices:/sys/devices scratch:/idxd-init/scratch,emptyDir"
INIT = {
    "dlb": (
        "enable-vfs",
        PRIVILEGED,
        "",
        "sysfs-devices:/sys/devices,DirectoryOrCreate "
        "sysfs-driver-dlb2:/sys/bus/pci/drivers/dlb2,DirectoryOrCreate",
    ),
    "dsa": (
        "intel-idxd-config-initcontainer",
        PRIVILEGED | SELINUX,
        "NODE_NAME= DEVICE_TYPE=dsa DSA_DRIVER=idxd",
        f"sys-bus-dsa:/sys/bus/dsa sys-bus-pci:/sys/bus/pci {IDXD} "
        "intel-dsa-config-volume:/idxd-init/conf,configMap",
    ),
    "fpga": (
        "intel-fpga-initcontainer",
        {"allowPrivilegeEscalation": False},
        "",
        "intel-fpga-sw:/opt/intel/fpga-sw,DirectoryOrCreate",
    ),
    "gpu": ("intel-gpu-initcontainer", SELINUX, "", f"nfd-sources:{NFD},DirectoryOrCreate"),
    "iaa": (
        "intel-iaa-initcontainer",
        PRIVILEGED | SELINUX,
        "NODE_NAME= DEVICE_TYPE=iaa",
        f"sys-bus-dsa:/sys/bus/dsa {IDXD} intel-iaa-config-volume:/idxd-init/conf,configMap",
    ),
    "qat": (
        "intel-qat-initcontainer",
        PRIVILEGED | SELINUX,
        "ENABLED_QAT_PF_PCIIDS=4948 4940 4942 4944 NODE_NAME=",
        "sysfs:/sys,DirectoryOrCreate intel-qat-config-volume:/qat-init/conf,configMap",
    ),
    "sgx": ("intel-sgx-initcontainer", SELINUX, "", f"nfd-features:{NFD},DirectoryOrCreate"),
}


@pytest.mark.parametrize("kind", INIT)
def test_init_container(kind):
    name, security, env, volumes = INIT[kind]
    spec = {"provisioningConfig": "c", "kernelVfDrivers": ["6xxxvf", "4xxxvf"], **init_image(kind)}
    pod = pod_of(fresh(kind, **spec))
    (init,) = pod["initContainers"]
    assert (init["name"], init["image"]) == (name, spec["initImage"])
    assert init["securityContext"] == {"readOnlyRootFilesystem": True, **security}
    assert " ".join(f"{v['name']}={v.get('value', '')}" for v in init.get("env", [])) == env
    assert " ".join(mounts(pod, init)) == volumes
    if kind == "qat":
        assert pod["volumes"][-1]["configMap"] == {"name": "c", "defaultMode": 288}


GPU = {
    "enableMonitoring": True,
    "monitoringMode": "split",
    "allowIDs": "0x56c0",
    "bypathMode": "all",
}
GPU_BASE = "-shared-dev-num 1 -allocation-policy none"


@pytest.mark.parametrize(
    ("kind", "spec", "flags"),
    [
        ("dlb", {}, ""),
        ("dsa", {}, "-driver idxd -shared-dev-num 1"),
        ("dsa", {"driver": "vfio-pci", "sharedDevNum": 3}, "-driver vfio-pci -shared-dev-num 3"),
        ("fpga", {}, "-mode af"),
        ("fpga", {"mode": "region"}, "-mode region"),
        ("gpu", {"monitoringMode": "split", "resourceManager": True}, GPU_BASE),
        ("gpu", {"denyIDs": "0x56c0,0x56c1"}, f"{GPU_BASE} -deny-ids 0x56c0,0x56c1"),
        (
            "gpu",
            GPU,
            f"-enable-monitoring -monitoring-mode=split {GPU_BASE} -allow-ids 0x56c0 -bypath all",
        ),
        ("npu", {"sharedDevNum": 2}, "-shared-dev-num 2"),
        ("qat", {}, "-dpdk-driver vfio-pci -kernel-vf-drivers c6xxvf,4xxxvf -max-num-devices 32"),
        (
            "qat",
            {
                "dpdkDriver": "igb_uio",
                "kernelVfDrivers": ["420xxvf"],
                "maxNumDevices": 1,
                "preferredAllocationPolicy": "packed",
            },
            "-dpdk-driver igb_uio -kernel-vf-drivers 420xxvf -max-num-devices 1 "
            "-allocation-policy packed",
        ),
        ("sgx", {}, "-enclave-limit 1 -provision-limit 1"),
        (
            "sgx",
            {"enclaveLimit": 2, "provisionLimit": 3, "dcapInfraResources": True},
            "-enclave-limit 2 -provision-limit 3 -dcap-infra-resources",
        ),
    ],
)
def test_arguments(kind, spec, flags):
    container = pod_of(fresh(kind, logLevel=4, **spec))["containers"][0]
    assert container["args"] == ["-v", "4", *flags.split()]


@pytest.mark.parametrize(
    ("kind", "version", "spec", "left_out", "warnings"),
    [
        ("dsa", ":0.34.9", {}, "-driver", 0),
        ("dsa", ":v0.34.9", {"driver": "vfio-pci"}, "-driver", 1),
        ("dsa", f":0.35.0-rc1@{DIGEST}", {}, "-driver", 0),
        ("dsa", ":0.36.1-rc1", {}, "", 0),
        ("dsa", ":0.35.0", {}, "", 0),
        ("dsa", ":0.100.0", {}, "", 0),
        ("dsa", f"@{DIGEST}", {}, "", 0),
        ("dsa", f":0.30.0@{DIGEST}", {}, "-driver", 0),
        ("gpu", ":0.35.0", GPU, "-monitoring-mode=split", 1),
        ("gpu", ":0.34.0", GPU, "-monitoring-mode=split -bypath", 2),
        ("gpu", ":0.33.0", GPU, "-monitoring-mode=split -allow-ids -bypath", 3),
        ("sgx", ":0.33.0", {"dcapInfraResources": True}, "-dcap-infra-resources", 1),
    ],
)
def test_old_image_is_kept_and_spared_late_flags(kind, version, spec, left_out, warnings):
    image = f"mirror.example:5000/x/intel-{kind}-plugin{version}"
    current = pod_of(fresh(kind, **spec))["containers"][0]
    old = pod_of(fresh(kind, image=image, **spec))["containers"][0]
    missing = [word for word in current["args"] if word[0] == "-" and word not in old["args"]]
    assert (old["image"], missing) == (image, left_out.split())
    assert len(ignored_flags(KINDS[kind], KINDS[kind].read(spec | {"image": image}))) == warnings


def test_vfio_moves_devfs_on_the_host_and_in_the_container():
    pod = pod_of(fresh("dsa", driver="vfio-pci"))
    assert "devfs:/dev/vfio,ro" in mounts(pod, pod["containers"][0])


def test_default_tag_is_per_kind_and_can_be_set():
    dlb, fpga, gpu = select_kinds(["gpu", "fpga", "dlb"], {"gpu": "0.35.0"})
    assert dlb.defaults({}) == {"image": "intel/intel-dlb-plugin:0.32.1"}
    assert gpu.defaults({"image": ""}) == {"image": "intel/intel-gpu-plugin:0.35.0"}
    assert fpga.defaults({"image": "mine"}) == {
        "initImage": "intel/intel-fpga-initcontainer:0.32.1"
    }


@pytest.mark.parametrize(
    ("kind", "spec", "says"),
    [
        *(
            ("npu", {"image": f"intel/intel-npu-plugin{tag}"}, "three-part version")
            for tag in ("", ":", ":latest", ":devel", ":0.36", ":0.036.0", ":0.36.0\n")
        ),
        ("npu", {"image": "intel-npu-plugin:0.36.0-rc1"}, "three-part version"),
        ("npu", {"image": f"intel-npu-plugin@{DIGEST.upper()}"}, "64 lower-case"),
        ("npu", {"image": "intel-npu-plugin/other:0.36.0"}, "named intel-npu-plugin"),
        ("npu", {"sharedDevNum": 0}, "spec.sharedDevNum"),
        ("dlb", {"initImage": "intel/intel-dlb-initimage:0.36.0"}, "intel-dlb-initcontainer"),
        ("fpga", {"mode": "fast"}, "spec.mode"),
        ("dsa", {"provisioningConfig": "c"}, "set initImage"),
        ("iaa", {"provisioningConfig": "c"}, "set initImage"),
        ("qat", {"provisioningConfig": "c", "kernelVfDrivers": ["4xxxvf"]}, "set initImage"),
        ("qat", {"provisioningConfig": "c", **init_image("qat")}, "4xxxvf or 420xxvf"),
        ("gpu", {"preferredAllocationPolicy": "packed"}, "sharedDevNum > 1"),
        ("gpu", {"allowIDs": "0x0001", "denyIDs": "0x0002"}, "not both"),
        ("gpu", {"allowIDs": "0x56C0"}, "allowIDs: "),
        ("gpu", {"denyIDs": "0x56c0,"}, "denyIDs: "),
    ],
)
def test_invalid_spec_says_what_to_change(kind, spec, says):
    with pytest.raises(InvalidSpecError, match=says):
        KINDS[kind].read(spec)

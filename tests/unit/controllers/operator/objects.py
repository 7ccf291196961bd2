"""Custom resources and their DaemonSets, for tests of the operator."""

import msgspec

from agent.cluster.records import Meta
from agent.controllers.operator import daemon_set
from agent.controllers.operator.catalog import KINDS

INIT_IMAGES = {
    "dlb": "intel-dlb-initcontainer",
    "dsa": "intel-idxd-config-initcontainer",
    "fpga": "intel-fpga-initcontainer",
    "gpu": "anything",
    "iaa": "intel-idxd-config-initcontainer",
    "qat": "intel-qat-initcontainer",
    "sgx": "intel-sgx-initcontainer",
}


def init_image(kind):
    return {"initImage": f"{INIT_IMAGES[kind]}:0.36.0"}


def custom_resource(kind, name="a", **spec):
    return {
        "apiVersion": "deviceplugin.intel.com/v1",
        "kind": f"{kind.title()}DevicePlugin",
        "metadata": {"name": name},
        "spec": spec,
    }


def fresh(kind, name="a", uid="u1", pull_secret=None, **spec):
    """What the operator would create, sharing no dictionary with its source."""
    owner = Meta(name=name, uid=uid)
    built = daemon_set.build(KINDS[kind], owner, KINDS[kind].read(spec), pull_secret)
    return msgspec.json.decode(msgspec.json.encode(built))


def pod_of(daemon_set):
    return daemon_set["spec"]["template"]["spec"]

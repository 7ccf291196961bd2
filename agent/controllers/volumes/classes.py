"""Reads StorageClasses, and says what keeps a claim from getting a volume. Pure."""

from agent.controllers.volumes.records import Claim, StorageClass
from agent.devices.volumes import DEFAULT_FILE_SYSTEM, SMALLEST_VOLUME

# Ours, and then those of Carina, TopoLVM and OpenEBS.
POOL_KEYS = ("pool", "carina.storage.io/disk-group-name", "topolvm.io/device-class", "volgroup")
FILE_SYSTEM_KEYS = ("csi.storage.k8s.io/fstype", "fsType")
# Their usual classes have these, which ask for what we do anyway.
_HARMLESS = {"storage": "lvm", "carina.storage.io/exclusively-raw-disk": "false"}
_ACCESS_MODES = {"ReadWriteOnce", "ReadWriteOncePod"}


def pool_of(storage_class: StorageClass) -> str:
    return min(_values(storage_class, POOL_KEYS), default="")


def file_system_of(storage_class: StorageClass) -> str:
    return min(_values(storage_class, FILE_SYSTEM_KEYS), default=DEFAULT_FILE_SYSTEM)


def size_for(claim: Claim, storage_class: StorageClass) -> int:
    if claim.spec.volume_mode == "Block":
        return claim.size
    return max(claim.size, SMALLEST_VOLUME[file_system_of(storage_class)])


def class_problem(storage_class: StorageClass) -> str:
    problem = _class_problem(storage_class)
    return problem and f"StorageClass {storage_class.metadata.name} {problem}"


def claim_problem(claim: Claim, storage_class: StorageClass) -> str:
    spec = claim.spec
    if modes := sorted(set(spec.access_modes) - _ACCESS_MODES):
        return (
            f"a volume on one node's disk cannot be {modes[0]}; "
            "create the claim anew with ReadWriteOnce or ReadWriteOncePod"
        )
    unsupported = {
        "dataSource": spec.data_source or spec.data_source_ref,
        "selector": spec.selector,
        "volumeAttributesClassName": spec.volume_attributes_class_name,
    }
    for field, value in unsupported.items():
        if value:
            return f"this driver supports no {field}; create the claim anew without one"
    return class_problem(storage_class)


def _class_problem(storage_class: StorageClass) -> str:
    if storage_class.volume_binding_mode != "WaitForFirstConsumer":
        return "binds at once; create it anew with volumeBindingMode: WaitForFirstConsumer"
    for key, value in sorted(storage_class.parameters.items()):
        if key not in (*POOL_KEYS, *FILE_SYSTEM_KEYS) and _HARMLESS.get(key) != value:
            return (
                f"has the unknown parameter {key[:100]!r}; "
                f"create it anew with only `pool` and `{FILE_SYSTEM_KEYS[0]}`"
            )
    if len(_values(storage_class, POOL_KEYS)) != 1:
        return "must name one pool; create it anew with the parameter `pool`"
    file_systems = _values(storage_class, FILE_SYSTEM_KEYS)
    if len(file_systems) > 1 or file_systems - SMALLEST_VOLUME.keys():
        return f"must name one known file system; set `{FILE_SYSTEM_KEYS[0]}` to ext4 or xfs"
    return ""


def _values(storage_class: StorageClass, keys: tuple[str, ...]) -> set[str]:
    return {value for key in keys if (value := storage_class.parameters.get(key))}

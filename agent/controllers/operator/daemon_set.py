"""The DaemonSet that a spec asks for. Pure."""

from collections.abc import Sequence

import msgspec

from agent.cluster.kinds import DAEMON_SETS, Json
from agent.cluster.records import Meta
from agent.controllers.operator.images import is_older
from agent.controllers.operator.kinds.parts import writable
from agent.controllers.operator.model import (
    AnyKind,
    Flag,
    InitContainer,
    Pod,
    Spec,
    Volume,
    init_image_of,
)

KUBELET_SOCKETS = writable("kubeletsockets", "/var/lib/kubelet/device-plugins")
DEFAULT_NODE_SELECTOR = {"kubernetes.io/arch": "amd64"}


def build(kind: AnyKind, owner: Meta, spec: Spec, pull_secret: str | None) -> Json:
    labels = {"app": kind.app}
    owner_reference = {
        "apiVersion": kind.api.api_version,
        "kind": kind.api.name,
        "name": owner.name,
        "uid": owner.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "apiVersion": DAEMON_SETS.api_version,
        "kind": DAEMON_SETS.name,
        "metadata": {
            "name": kind.daemon_set_name(owner.name),
            "labels": labels,
            "ownerReferences": [owner_reference],
        },
        "spec": {
            "selector": {"matchLabels": labels},
            "updateStrategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
            },
            "template": {
                "metadata": {"labels": labels},
                "spec": _pod_spec(kind, spec, pull_secret),
            },
        },
    }


def ignored_flags(kind: AnyKind, spec: Spec) -> list[str]:
    """Say which of the spec's wishes its image is too old for."""
    return [
        f"{' '.join(flag.words)} is left out: it needs {kind.app} {flag.since} or later"
        for flag in kind.pod(spec).flags
        if _is_too_new(flag, spec) and not flag.implied
    ]


def _is_too_new(flag: Flag, spec: Spec) -> bool:
    return bool(flag.since) and is_older(spec.image, flag.since)


def _pod_spec(kind: AnyKind, spec: Spec, pull_secret: str | None) -> Json:
    pod = kind.pod(spec)
    init = pod.init if init_image_of(spec) else None
    volumes = [*pod.volumes, KUBELET_SOCKETS]
    all_volumes = [*volumes, *(init.volumes if init else ())]
    return _present(
        automountServiceAccountToken=None if pod.mounts_token else False,
        nodeSelector=spec.node_selector or DEFAULT_NODE_SELECTOR,
        tolerations=[msgspec.to_builtins(toleration) for toleration in spec.tolerations],
        imagePullSecrets=[{"name": pull_secret}] if pull_secret else None,
        initContainers=[_init_container(init, init_image_of(spec))] if init else None,
        containers=[_container(kind.app, spec, pod, volumes)],
        volumes=[{"name": volume.name, **volume.source} for volume in all_volumes],
    )


def _container(name: str, spec: Spec, pod: Pod, volumes: Sequence[Volume]) -> Json:
    words = [word for flag in pod.flags if not _is_too_new(flag, spec) for word in flag.words]
    return _present(
        name=name,
        image=spec.image,
        imagePullPolicy="IfNotPresent",
        args=["-v", str(spec.log_level), *words],
        env=list(pod.env),
        resources={
            "requests": {"cpu": pod.cpu[0], "memory": pod.memory[0]},
            "limits": {"cpu": pod.cpu[1], "memory": pod.memory[1]},
        },
        securityContext=_present(
            readOnlyRootFilesystem=True,
            allowPrivilegeEscalation=False,
            capabilities={"drop": ["ALL"]},
            seccompProfile={"type": "RuntimeDefault"},
            seLinuxOptions={"type": "container_device_plugin_t"} if pod.selinux else None,
        ),
        terminationMessagePath=pod.termination_log or None,
        volumeMounts=_mounts(volumes),
    )


def _init_container(init: InitContainer, image: str) -> Json:
    return _present(
        name=init.name,
        image=image,
        imagePullPolicy="IfNotPresent",
        env=list(init.env),
        securityContext={"readOnlyRootFilesystem": True, **init.security},
        volumeMounts=_mounts(init.volumes),
    )


def _mounts(volumes: Sequence[Volume]) -> list[Json]:
    return [
        _present(name=volume.name, mountPath=volume.path, readOnly=volume.read_only or None)
        for volume in volumes
    ]


def _present(**fields: object) -> Json:
    """Leave out what the server would not store either."""
    return {name: value for name, value in fields.items() if value is not None and value != []}

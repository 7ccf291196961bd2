"""The defaulting and validating webhooks, at the paths that Intel's operator uses. Pure."""

import msgspec

from agent.cluster.kinds import Json
from agent.cluster.records import Record
from agent.controllers.operator.daemon_set import ignored_flags
from agent.controllers.operator.model import AnyKind, InvalidSpecError
from agent.webhooks.admission import AdmissionResponse, Request


class _Object(Record, frozen=True):
    spec: Json | None = None


_decode = msgspec.json.Decoder(_Object | None).decode


def mutate_path(kind: AnyKind) -> str:
    return f"/mutate-deviceplugin-intel-com-v1-{kind.name}deviceplugin"


def validate_path(kind: AnyKind) -> str:
    return f"/validate-deviceplugin-intel-com-v1-{kind.name}deviceplugin"


def mutate(kind: AnyKind, request: Request) -> AdmissionResponse:
    try:
        new: _Object | None = _decode(request.object)
    except msgspec.ValidationError as error:
        return _unreadable(kind, error)
    if new is None:
        return AdmissionResponse()
    if new.spec is None:
        return AdmissionResponse(patch=[{"op": "add", "path": "/spec", "value": kind.defaults({})}])
    # An empty value has its writer's name on it, so one put in its place would count as chosen.
    defaults = [(k, v) for k, v in kind.defaults(new.spec).items() if k not in new.spec]
    return AdmissionResponse(
        patch=[{"op": "add", "path": f"/spec/{k}", "value": v} for k, v in defaults]
    )


def validate(kind: AnyKind, request: Request) -> AdmissionResponse:
    try:
        new: _Object | None = _decode(request.object)
        old: _Object | None = _decode(request.old_object)
    except msgspec.ValidationError as error:
        return _unreadable(kind, error)
    # An invalid object from before the webhook must still be able to lose its finalizers.
    if new is None or (old and _defaulted(kind, old) == _defaulted(kind, new)):
        return AdmissionResponse()
    try:
        return AdmissionResponse(warnings=ignored_flags(kind, kind.read(new.spec or {})))
    except InvalidSpecError as error:
        return AdmissionResponse(refusal=str(error))


def _defaulted(kind: AnyKind, wish: _Object) -> Json:
    spec = wish.spec or {}
    return spec | kind.defaults(spec)


def _unreadable(kind: AnyKind, error: Exception) -> AdmissionResponse:
    return AdmissionResponse(refusal=f"this is not a {kind.api.name}: {error}")

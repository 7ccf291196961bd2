"""The CRDs, access and webhooks that the operator needs, made from the kinds' descriptions."""

from msgspec import inspect

from agent.cluster.kinds import DAEMON_SETS, NODES, PODS, Json
from agent.cluster.runtime.manifests import (
    WATCH,
    Requirements,
    Rule,
    Webhook,
    crd,
    event_rule,
    lease_rules,
)
from agent.controllers.operator.catalog import select_kinds
from agent.controllers.operator.model import GROUP, AnyKind
from agent.controllers.operator.records import PluginStatus
from agent.controllers.operator.reviews import mutate_path, validate_path
from agent.controllers.operator.settings import OperatorSettings

# Intel's operator elects on a Lease of this name, so it and we never act at once.
LEASE = "d1c7b6d5.intel.com"

_COLUMNS = (
    {"name": "Desired", "type": "integer", "jsonPath": ".status.desiredNumberScheduled"},
    {"name": "Ready", "type": "integer", "jsonPath": ".status.numberReady"},
    {"name": "Node Selector", "type": "string", "jsonPath": ".spec.nodeSelector"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
)
_SCALARS = {inspect.StrType: "string", inspect.BoolType: "boolean", inspect.IntType: "integer"}


def requirements(settings: OperatorSettings) -> Requirements:
    namespace = settings.namespace
    common = Requirements(
        rules=(
            Rule(DAEMON_SETS, (*WATCH, "create", "patch", "delete"), namespace=namespace),
            Rule(PODS, WATCH, namespace=namespace),
            *lease_rules(namespace, LEASE),
            event_rule(),
        )
    )
    return sum(map(_requirements_of, select_kinds(settings.kinds, settings.image_tags)), common)


def _requirements_of(kind: AnyKind) -> Requirements:
    api, operations = kind.api, ("CREATE", "UPDATE")
    rules = [
        Rule(api, ("get", *WATCH)),
        Rule(api, ("patch",), "status"),
        # Where OwnerReferencesPermissionEnforcement is on, blockOwnerDeletion needs this.
        Rule(api, ("update",), "finalizers"),
    ]
    if kind.rival:
        rules.append(Rule(NODES, WATCH))
    spec = _schema(inspect.type_info(kind.spec))
    status = _schema(inspect.type_info(PluginStatus))
    status["required"] = ["desiredNumberScheduled", "numberReady"]
    return Requirements(
        rules=tuple(rules),
        crds=(crd(api, namespaced=False, spec=spec, status=status, columns=_COLUMNS),),
        webhooks=(
            Webhook(f"default-{kind.name}.{GROUP}", "Mutating", mutate_path(kind), api, operations),
            Webhook(
                f"check-{kind.name}.{GROUP}", "Validating", validate_path(kind), api, operations
            ),
        ),
    )


def _schema(info: inspect.Type) -> Json:
    """A structural schema, which unlike msgspec's own has no references and no unions."""
    match info:
        case inspect.Metadata():
            return _schema(info.type) | (info.extra_json_schema or {})
        case inspect.UnionType():
            return _schema(next(t for t in info.types if not isinstance(t, inspect.NoneType)))
        case inspect.StructType():
            properties = {field.encode_name: _schema(field.type) for field in info.fields}
            return {"type": "object", "properties": properties}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _schema(info.value_type)}
        case inspect.VarTupleType():
            return {"type": "array", "items": _schema(info.item_type)}
        case inspect.LiteralType():
            return {"type": "string", "enum": list(info.values)}
        case inspect.IntType(ge=int(minimum)):
            return {"type": "integer", "minimum": minimum}
    return {"type": _SCALARS[type(info)]}

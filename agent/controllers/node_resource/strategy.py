"""The strategy of one node. Later layers win, field by field:

1. the defaults, then the top level of the configuration;
2. the first `nodeConfigs` entry that selects the node;
3. the node's strategy annotation;
4. the node's ratio labels.
"""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from agent.controllers.node_resource.colocation import Colocation, Layer, selects
from agent.controllers.node_resource.go_json import out_of_range, read_json
from agent.controllers.node_resource.names import NODE_PREFIX

STRATEGY_ANNOTATION = NODE_PREFIX + "colocation-strategy"
_RATIO_LABELS = {
    NODE_PREFIX + "cpu-reclaim-ratio": "cpu_reclaim_threshold_percent",
    NODE_PREFIX + "memory-reclaim-ratio": "memory_reclaim_threshold_percent",
    NODE_PREFIX + "mid-static-cpu-reserved-ratio": "mid_static_cpu_reserved_percent",
    NODE_PREFIX + "mid-static-memory-reserved-ratio": "mid_static_memory_reserved_percent",
}
_RATIO = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Strategy(Struct, frozen=True, kw_only=True):
    enable: bool = False
    cpu_reclaim_threshold_percent: int = 60
    memory_reclaim_threshold_percent: int = 65
    cpu_calculate_policy: str = "usage"
    memory_calculate_policy: str = "usage"
    batch_cpu_threshold_percent: int | None = None
    batch_memory_threshold_percent: int | None = None
    mid_cpu_threshold_percent: int = 100
    mid_memory_threshold_percent: int = 100
    mid_unallocated_percent: int = 0
    mid_reclaim_mode: str = "dynamic"
    mid_static_cpu_reserved_percent: int = 0
    mid_static_memory_reserved_percent: int = 0
    degrade_time_minutes: int = 15
    update_time_threshold_seconds: int = 300
    resource_diff_threshold: float = 0.1
    metric_aggregate_duration_seconds: int = 300
    metric_report_interval_seconds: int = 60
    metric_memory_collect_policy: str = "usageWithoutPageCache"

    overridden_by: tuple[str, ...] = ()
    """The layers above the top level that apply, for a person to read."""
    warnings: tuple[str, ...] = ()
    """The layers that were ignored, and why."""


_FIELDS = [name for name in Layer.__struct_fields__ if name in Strategy.__struct_fields__]


def read_colocation(text: str) -> Colocation:
    """Raise ValueError if it does not parse, or if a top-level field is out of range."""
    colocation = read_json(text, Colocation)
    if problem := _problem(colocation):
        raise ValueError(problem)
    return colocation


def strategy_for(
    colocation: Colocation, labels: Mapping[str, str], annotations: Mapping[str, str]
) -> Strategy:
    strategy = _laid_over(Strategy(), colocation)
    for index, entry in enumerate(colocation.node_configs):
        if selects(entry.node_selector, labels):
            strategy = _override(strategy, entry, f"nodeConfigs entry {entry.name or index}")
            break
    if text := annotations.get(STRATEGY_ANNOTATION):
        source = f"annotation {STRATEGY_ANNOTATION}"
        try:
            strategy = _override(strategy, read_json(text, Layer), source)
        except ValueError as error:
            strategy = _ignore(strategy, source, str(error))
    for label, name in _RATIO_LABELS.items():
        if label in labels:
            strategy = _override_by_label(strategy, label, labels[label], name)
    # An override can switch a node off, never on.
    return strategy if colocation.enable else replace(strategy, enable=False)


def _override_by_label(strategy: Strategy, label: str, text: str, name: str) -> Strategy:
    if not _RATIO.fullmatch(text) or float(text) * 100 >= 2**63:
        return _ignore(strategy, f"label {label}", f"{text!r} is not a ratio like 0.6")
    # Truncated in floating point, as Koordinator does: 0.58 gives 57.
    return _override(strategy, replace(Layer(), **{name: int(float(text) * 100)}), f"label {label}")


def _override(strategy: Strategy, layer: Layer, source: str) -> Strategy:
    if problem := _problem(layer):
        return _ignore(strategy, source, problem)
    return replace(_laid_over(strategy, layer), overridden_by=(*strategy.overridden_by, source))


def _ignore(strategy: Strategy, source: str, problem: str) -> Strategy:
    return replace(strategy, warnings=(*strategy.warnings, f"{source} is ignored: {problem}"))


def _laid_over(strategy: Strategy, layer: Layer) -> Strategy:
    given = {name: value for name in _FIELDS if (value := getattr(layer, name)) is not None}
    return replace(strategy, **given)


def _problem(layer: Layer) -> str:
    policy: str | None = layer.metric_memory_collect_policy
    return "metricMemoryCollectPolicy is empty" if policy == "" else out_of_range(layer)

"""CPUNormalization and ResourceAmplification: ratios that Koordinator's other components act on."""

import json
import math

from msgspec import Struct

from agent.controllers.node_resource.config_map import (
    Amplification,
    AmplificationLayer,
    ModelRatios,
    Normalization,
    NormalizationLayer,
    first_match,
)
from agent.controllers.node_resource.go_json import read_json
from agent.controllers.node_resource.model import Inputs, Offer, known
from agent.controllers.node_resource.names import (
    AMPLIFICATION_ANNOTATION,
    NODE_PREFIX,
    NORMALIZATION_ANNOTATION,
)
from agent.controllers.node_resource.objects import CPU_INFO_ANNOTATION, NodeFacts

ENABLED_LABEL = NODE_PREFIX + "cpu-normalization-enabled"
LOWEST_RATIO, HIGHEST_RATIO = 1, 5
# The spellings of Go's strconv.ParseBool.
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE")


class _Cpu(Struct, frozen=True, rename="camel"):
    cpu_model: str = ""
    hyper_thread_enabled: bool = False
    turbo_enabled: bool = False


def normalization(inputs: Inputs, earlier: Offer) -> Offer:
    if not inputs.strategy.enable:
        return Offer()
    top: Normalization = known(inputs.normalization)
    own = first_match(top.node_configs, inputs.node.labels) or NormalizationLayer()
    ratio = 1.0
    if _switched_on(inputs.node, bool(top.enable if own.enable is None else own.enable)):
        ratio = _ratio_of_cpu(known(inputs.cpu_info), top, own)
    return Offer(annotations={NORMALIZATION_ANNOTATION: f"{ratio:.2f}"})


def amplification(inputs: Inputs, earlier: Offer) -> Offer:
    if not inputs.strategy.enable:
        return Offer(annotations={AMPLIFICATION_ANNOTATION: None})
    top: Amplification = known(inputs.amplification)
    own = first_match(top.node_configs, inputs.node.labels) or AmplificationLayer()
    ratios = {}
    if top.enable if own.enable is None else own.enable:
        ratios = top.resource_amplification_ratio | own.resource_amplification_ratio
    normalized = earlier.annotations.get(NORMALIZATION_ANNOTATION)
    cpu = ratios.get("cpu", 1) * (
        float(normalized) if normalized else stored_ratio(inputs.node) or 1
    )
    if cpu > 1:
        ratios["cpu"] = cpu
    for name, ratio in ratios.items():
        if not 1 <= ratio < math.inf:
            raise ValueError(f"the amplification ratio of {name} is {ratio}; make it at least 1")
    # Two decimals, which no JSON encoder writes.
    pairs = ",".join(f"{json.dumps(name)}:{ratios[name]:.2f}" for name in sorted(ratios))
    return Offer(annotations={AMPLIFICATION_ANNOTATION: f"{{{pairs}}}" if pairs else None})


def stored_ratio(node: NodeFacts) -> float | None:
    """The normalization ratio on the Node, if it has a usable one."""
    try:
        ratio = float(node.annotations.get(NORMALIZATION_ANNOTATION, ""))
    except ValueError:
        return None
    return ratio if 0 < ratio < math.inf else None


def _switched_on(node: NodeFacts, configured: bool) -> bool:
    label = node.labels.get(ENABLED_LABEL)
    if label is None:
        return configured
    if label not in _TRUE + _FALSE:
        raise ValueError(f"label {ENABLED_LABEL} is {label!r}; make it true or false")
    return label in _TRUE


def _ratio_of_cpu(cpu_info: str, top: NormalizationLayer, own: NormalizationLayer) -> float:
    if not cpu_info:
        raise ValueError(
            f"the NodeResourceTopology has no annotation {CPU_INFO_ANNOTATION}; koordlet writes it"
        )
    cpu = read_json(cpu_info, _Cpu)
    model = (top.ratio_model | own.ratio_model).get(cpu.cpu_model, ModelRatios())
    listed = {
        (False, False): model.base_ratio,
        (True, False): model.hyper_thread_enabled_ratio,
        (False, True): model.turbo_enabled_ratio,
        (True, True): model.hyper_thread_turbo_enabled_ratio,
    }[cpu.hyper_thread_enabled, cpu.turbo_enabled]
    ratio = next((r for r in (listed, own.default_ratio, top.default_ratio) if r is not None), None)
    if ratio is None:
        raise ValueError(f"ratioModel has no ratio for {cpu.cpu_model!r}; add it, or defaultRatio")
    if not LOWEST_RATIO <= ratio <= HIGHEST_RATIO:
        raise ValueError(f"the ratio is {ratio}; make it {LOWEST_RATIO} to {HIGHEST_RATIO}")
    return ratio

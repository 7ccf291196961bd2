"""What `qos` is doing, as lines for a person, as data and as metrics. Pure."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from prometheus_client.metrics_core import Metric

from agent.controllers.node_resource.checks import NEVER_TAKEN_BACK
from agent.controllers.node_resource.explanation import term_lines
from agent.controllers.qos.evictor import BLOCKERS, Block, Decision
from agent.controllers.qos.sampling import Sample
from agent.controllers.qos.subject import Subject
from agent.controllers.qos.suppression import is_at_minimum
from agent.controllers.qos.suppressor import Suppressor
from agent.manager.report import Report
from agent.telemetry.metrics import gauge_family


def report_while_off(*, on_sale: bool) -> Report:
    warning = f"{NEVER_TAKEN_BACK}; set enable in the ConfigMap's resource-threshold-config"
    return Report(summary="off", warnings=(warning,) if on_sale else ())


def report(
    last: tuple[Subject, Sample] | None,
    cpu: Suppressor,
    decisions: Collection[Decision],
    blocks: Sequence[Block],
    problems: Sequence[str],
) -> Report:
    warnings = (*problems, *(f"eviction is blocked: {block.text}" for block in blocks))
    past = [f"{d.at} pod {d.pod}: {_outcome(d)} {d.why}" for d in decisions]
    details: dict[str, Any] = {
        "decisions": msgspec.to_builtins(list(decisions)),
        "blockedBy": [block.reason for block in blocks],
    }
    if last is None:
        return Report(summary="no sample yet", warnings=warnings, lines=(*past,), details=details)
    subject, sample = last
    thresholds = subject.node.thresholds
    details["cpu"] = {
        "quota": cpu.quota,
        "used": sum(sample.batch.values()),
        "terms": {term.name: term.value for term in cpu.allowance.terms},
        "pods": cpu.held,
    }
    details["memory"] = {
        "usedPercent": sample.memory.percent,
        "thresholdPercent": thresholds.memory_evict_threshold_percent,
        "lowerPercent": thresholds.memory_goal_percent,
    }
    return Report(
        summary=(
            f"{len(sample.batch)} batch pods use {sum(sample.batch.values())}m of the "
            f"{cpu.quota}m of CPU that they may; {sample.memory.percent} % of the memory is used, "
            f"and they are evicted from {thresholds.memory_evict_threshold_percent} %"
        ),
        warnings=warnings,
        lines=(*_cpu_lines(subject, sample, cpu), *past),
        details=details,
    )


def families(sample: Sample | None, cpu: Suppressor, blocks: Sequence[Block]) -> Iterator[Metric]:
    reasons = {block.reason for block in blocks}
    yield gauge_family(
        "qos_eviction_blocked",
        "1 while batch pods cannot be evicted for this reason.",
        ["reason"],
        (([reason], reason in reasons) for reason in BLOCKERS),
    )
    if sample is None:
        return
    yield gauge_family(
        "qos_batch_cpu_millicores",
        "The quota of all batch pods together, and what they use.",
        ["figure"],
        [(["quota"], cpu.quota or 0), (["used"], sum(sample.batch.values()))],
    )
    yield gauge_family(
        "qos_batch_cpu_at_minimum",
        "1 while batch pods run, and the node has no more CPU for them than the minimum.",
        [],
        [((), bool(sample.batch) and is_at_minimum(cpu.allowance))],
    )
    yield gauge_family(
        "qos_memory_used_ratio",
        "The share of the node's memory that is used, as eviction counts it.",
        [],
        [((), sample.memory.used / sample.memory.capacity)],
    )


def _cpu_lines(subject: Subject, sample: Sample, cpu: Suppressor) -> Iterator[str]:
    policy = subject.node.thresholds.cpu_suppress_policy
    aside = "" if policy == "cfsQuota" else f", also under cpuSuppressPolicy {policy}"
    yield f"CPU for batch in millicores, enforced by a quota on each pod{aside}"
    yield from term_lines(cpu.allowance, f"the quota is {cpu.quota:,}")
    for key, share in sorted(cpu.held.items()):
        yield f"pod {key} is held to {share}m and uses {sample.batch[key]}m"


def _outcome(decision: Decision) -> str:
    if decision.outcome == "evicted":
        return "evicted, because"
    return f"not evicted ({decision.outcome}), though"

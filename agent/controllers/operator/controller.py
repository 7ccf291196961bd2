"""The operator: webhooks on every enabled host, and the reconcilers on the one that leads.

Informers start only once the Lease is ours, so a new leader works from lists that are newer than
its predecessor's last write. Each kind waits for its own CRD and holds up no other.
"""

import asyncio
import os
from collections.abc import AsyncIterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace
from prometheus_client.metrics_core import Metric

from agent.cluster.kinds import DAEMON_SETS, NODES, PODS
from agent.cluster.runtime.cache import Cache, State
from agent.cluster.runtime.session import Cluster
from agent.controllers.operator import records, reviews
from agent.controllers.operator.catalog import select_kinds
from agent.controllers.operator.manifests import LEASE
from agent.controllers.operator.model import AnyKind, Rival
from agent.controllers.operator.reconciler import Reconciler, Sources
from agent.controllers.operator.settings import OperatorSettings
from agent.devices.topics import Bus
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics, gauge_family
from agent.webhooks.server import WebhookServer


class Operator:
    def __init__(
        self,
        settings: OperatorSettings,
        cluster: Cluster,
        webhooks: WebhookServer,
        bus: Bus,
        metrics: Metrics,
    ) -> None:
        # The variable is how Intel's operator is told, so its environment can be carried over.
        secret = settings.image_pull_secret or os.environ.get("DEVICEPLUGIN_SECRET")
        self._settings = replace(settings, image_pull_secret=secret)
        self._cluster = cluster
        self._webhooks = webhooks
        self._bus = bus
        self._metrics = metrics
        self._kinds = select_kinds(settings.kinds, settings.image_tags)
        self._election = cluster.election(settings.namespace, LEASE)
        self._reconcilers: list[Reconciler] = []

    async def run(self) -> None:
        with ExitStack() as routes:
            for kind in self._kinds:
                for path, review in (
                    (reviews.mutate_path(kind), reviews.mutate),
                    (reviews.validate_path(kind), reviews.validate),
                ):
                    routes.enter_context(self._webhooks.route(path, partial(review, kind)))
            await self._election.run(self._lead)

    def report(self) -> Report:
        election = self._election
        details = {"leading": election.leading, "holder": election.holder}
        if not election.leading:
            lease = f"Lease {self._settings.namespace}/{LEASE}"
            return Report(
                summary=f"standing by; {lease} is held by {election.holder or 'nobody'}",
                waiting_for="" if election.holder else f"{lease}: {election.problem or 'electing'}",
                warnings=(election.problem,) if election.problem else (),
                details=details,
            )
        unlisted = {name: None for each in self._reconcilers for name in _unlisted(each)}
        counts = {
            each.kind.api.name: len(each.sources.objects.records) for each in self._reconcilers
        }
        return Report(
            summary=f"leading, with DaemonSets in {self._settings.namespace}",
            waiting_for=f"the first list of {', '.join(unlisted)}" if unlisted else "",
            warnings=tuple(warning for each in self._reconcilers for warning in _warnings(each)),
            lines=tuple(line for each in self._reconcilers for line in _lines(each)),
            details=details | {"objects": counts},
        )

    async def _lead(self) -> None:
        try:
            with self._metrics.collecting(self._collect):
                async with asyncio.TaskGroup() as group:
                    for kind in self._kinds:
                        group.create_task(self._serve(kind))
        finally:
            self._reconcilers.clear()

    async def _serve(self, kind: AnyKind) -> None:
        informer, namespace = self._cluster.informer, self._settings.namespace
        our_apps = f"app in ({','.join(each.app for each in self._kinds)})"
        async with (
            informer(kind.api, records.PluginObject) as objects,
            # By no label: a hand edit can remove it, and a stranger's DaemonSet can have our name.
            informer(DAEMON_SETS, records.DaemonSet, namespace=namespace) as daemon_sets,
            informer(
                PODS,
                records.PluginPod,
                namespace=namespace,
                labels=our_apps,
                transform=records.placement,
            ) as pods,
            asyncio.TaskGroup() as group,
        ):
            sources = Sources(objects, daemon_sets, pods)
            reconciler = Reconciler(kind, sources, self._settings, self._cluster, self._metrics)
            self._reconcilers.append(reconciler)
            group.create_task(reconciler.run())
            if kind.rival:
                group.create_task(self._follow_rival(kind.rival, reconciler))

    async def _follow_rival(self, rival: Rival, reconciler: Reconciler) -> None:
        """Other agents label their Nodes. For ours the bus knows, even with node_report off."""
        own_node = await self._cluster.node_name()

        async def follow(changes: AsyncIterable[object]) -> None:
            async for _ in changes:
                inventory = self._bus.inventories.value.get(rival.plugin)
                here = {own_node} if inventory and inventory.devices else set()
                reconciler.set_rival_nodes(here | set(labelled.records))

        async with (
            self._cluster.informer(
                NODES, records.NodeName, labels=rival.node_label, transform=records.name_only
            ) as labelled,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(follow(labelled.changes()))
            group.create_task(follow(self._bus.inventories))

    def _collect(self) -> Iterator[Metric]:
        yield gauge_family(
            "operator_objects",
            "Custom resources of each kind, as the leader sees them.",
            ["kind"],
            (([r.kind.api.name], len(r.sources.objects.records)) for r in self._reconcilers),
        )
        yield gauge_family(
            "operator_objects_with_warnings",
            "Custom resources that are invalid, blocked or overlapping; their Events say why.",
            ["kind"],
            (([r.kind.api.name], sum(map(bool, r.notices.values()))) for r in self._reconcilers),
        )


def _unlisted(reconciler: Reconciler) -> Iterator[str]:
    sources = reconciler.sources
    caches: dict[str, Cache[Any]] = {
        reconciler.kind.api.plural: sources.objects,
        DAEMON_SETS.plural: sources.daemon_sets,
        PODS.plural: sources.pods,
    }
    for name, cache in caches.items():
        if cache.listed_at is None and cache.state is not State.ABSENT:
            yield name


def _warnings(reconciler: Reconciler) -> Iterator[str]:
    problems = {name: [error] for name, error in reconciler.queue.errors.items()}
    for name, notices in reconciler.notices.items():
        problems.setdefault(name, []).extend(notice.message for notice in notices)
    for name, messages in sorted(problems.items()):
        for message in dict.fromkeys(messages):
            yield f"{reconciler.kind.api.name} {name}: {message}"


def _lines(reconciler: Reconciler) -> Iterator[str]:
    kind, objects = reconciler.kind.api.name, reconciler.sources.objects
    if objects.problem:
        yield f"{kind}: {objects.problem}"
    for name, wish in sorted(objects.records.items()):
        status = wish.status
        yield f"{kind} {name}: {status.number_ready} of {status.desired_number_scheduled} ready"

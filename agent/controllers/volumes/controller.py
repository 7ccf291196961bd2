"""`controllers.volumes`: serves claims for the whole cluster, while it holds the Lease."""

from agent.cluster.runtime.session import Cluster
from agent.controllers.volumes.inputs import watching
from agent.controllers.volumes.leader import Leader
from agent.controllers.volumes.records import LEASE, NAMESPACE
from agent.controllers.volumes.writer import Writer
from agent.manager.report import Report
from agent.telemetry.metrics import Metrics

MAX_WARNINGS = 10


class Volumes:
    def __init__(self, cluster: Cluster, metrics: Metrics) -> None:
        self._cluster, self._metrics = cluster, metrics
        self._election = cluster.election(NAMESPACE, LEASE)
        self._leader: Leader | None = None

    async def run(self) -> None:
        await self._election.run(self._lead)

    def report(self) -> Report:
        election, leader = self._election, self._leader
        if leader is None:
            summary = f"standing by; {election.holder or 'nobody'} leads"
            return Report(summary=summary, warnings=(election.problem,) if election.problem else ())
        inputs = leader.inputs
        if not all(cache.synced for cache in inputs.caches):
            problems = tuple(cache.problem for cache in inputs.caches if cache.problem)
            return Report(summary="leading, and waiting for current lists", warnings=problems)
        volumes = sum(len(inputs.volumes_on[node]) for node in inputs.volumes_on)
        pending = sum(len(inputs.claims_on[node]) for node in inputs.claims_on)
        errors = [f"node {name}: {error}" for name, error in leader.nodes.errors.items()]
        return Report(
            summary=f"leading; volumes: {volumes}, claims that wait for their node: {pending}",
            warnings=tuple(errors[:MAX_WARNINGS]),
            details={"volumes": volumes, "pendingClaims": pending},
        )

    async def _lead(self) -> None:
        async with watching(self._cluster) as inputs:
            self._leader = Leader(inputs, Writer(self._cluster), self._metrics)
            try:
                await self._leader.run()
            finally:
                self._leader = None

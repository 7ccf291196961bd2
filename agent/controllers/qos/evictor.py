"""Evicts through the API until a shortage is covered, and says why or why not.

It never ends a container itself, so disruption budgets and grace periods hold.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

import structlog
from msgspec import Struct
from msgspec.structs import replace

from agent.cluster.errors import (
    ApiError,
    BudgetError,
    ConflictError,
    NotFoundError,
    UnavailableError,
)
from agent.cluster.kinds import PODS
from agent.cluster.records import timestamp
from agent.cluster.runtime.session import Cluster
from agent.controllers.qos.batch_pods import BatchPod
from agent.controllers.qos.victims import Candidate, Resource, Shortage
from agent.notice import Notice
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# As in koordlet: time for the figures to show what an eviction has done.
REST_SECONDS: dict[Resource, float] = {"memory": 4, "cpu": 20}
# Nobody is evicted on older figures.
FRESH_SECONDS = 5
REQUEST_SECONDS = 5
# Then a pod waits behind the others: its eviction alone may fail, as in a broken webhook.
UNANSWERED_TRIES = 2
DECISIONS_KEPT = 10

API_SERVER, BUDGET, REFUSED, STALE = BLOCKERS = ("api_server", "budget", "refused", "stale")


class Block(NamedTuple):
    reason: str
    """One of `BLOCKERS`."""
    text: str


NO_FRESH_FIGURES = Block(STALE, f"the figures are over {FRESH_SECONDS} s old")


class Decision(Struct, frozen=True):
    at: str
    pod: str
    resource: Resource
    outcome: str
    why: str


class Evictor:
    def __init__(self, cluster: Cluster, metrics: Metrics) -> None:
        self.decisions: deque[Decision] = deque(maxlen=DECISIONS_KEPT)
        self.blocks: dict[Resource, Block] = {}
        """What keeps a shortage from being covered."""
        self._cluster = cluster
        self._notices = {each: Notice("eviction blocked", resource=each) for each in REST_SECONDS}
        self._rest_until = dict.fromkeys(REST_SECONDS, 0.0)
        self._evicted: set[str] = set()
        self._unanswered: Counter[str] = Counter()
        self._outcomes = metrics.counter(
            "qos_evictions_total",
            "Evictions of batch pods that were asked for: evicted, or what blocked them.",
            ["resource", "outcome"],
        )

    def is_resting(self, resource: Resource) -> bool:
        return time.monotonic() < self._rest_until[resource]

    def marking_evicted(self, pods: Iterable[BatchPod]) -> list[BatchPod]:
        """The watch lags our own evictions."""
        by_uid = {pod.record.metadata.uid: pod for pod in pods}
        self._evicted &= by_uid.keys()
        for uid in self._unanswered.keys() - by_uid.keys():
            del self._unanswered[uid]
        return [replace(p, leaving=True) if u in self._evicted else p for u, p in by_uid.items()]

    def excuse_silence(self) -> None:
        """The server is away for all, so the requests that it left unanswered change no order."""
        self._unanswered.clear()

    async def cover(
        self, resource: Resource, shortage: Shortage | None, measured_at: float
    ) -> None:
        block = await self._evict_for(shortage, measured_at) if shortage else None
        self.blocks.pop(resource, None)
        if block:
            self.blocks[resource] = block
        self._notices[resource].set(block.text if block else "")

    async def _evict_for(self, shortage: Shortage, measured_at: float) -> Block | None:
        """A pod that is refused makes way for the next. One of unknown fate ends the round."""
        left, block = shortage.amount, None
        for candidate in sorted(shortage.candidates, key=self._turn):
            if left <= 0:
                break
            if time.monotonic() - measured_at > FRESH_SECONDS:
                return block or NO_FRESH_FIGURES
            refusal = await self._evict(shortage, candidate)
            self._rest_until[shortage.resource] = time.monotonic() + REST_SECONDS[shortage.resource]
            if refusal is None:
                left -= candidate.frees
                continue
            block = refusal
            if refusal.reason == API_SERVER:
                self._unanswered[candidate.pod.record.metadata.uid] += 1
                break
        return block if left > 0 else None

    def _turn(self, candidate: Candidate) -> int:
        return self._unanswered[candidate.pod.record.metadata.uid] // UNANSWERED_TRIES

    async def _evict(self, shortage: Shortage, candidate: Candidate) -> Block | None:
        meta, why = candidate.pod.record.metadata, shortage.about(candidate)
        block = None
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                await self._cluster.client.evict(meta.namespace, meta.name, uid=meta.uid)
        except (NotFoundError, ConflictError):  # It has gone by itself.
            return None
        except BudgetError:
            block = Block(BUDGET, f"a disruption budget protects pod {meta.key}; loosen it")
        except (UnavailableError, TimeoutError) as error:
            block = Block(API_SERVER, f"the API server is away ({str(error) or 'no answer'})")
        except ApiError as error:
            block = Block(REFUSED, f"{error}; apply what `device-agent manifests` prints")
        outcome = block.reason if block else "evicted"
        self._outcomes.labels(shortage.resource, outcome).inc()
        if block is None:
            self._evicted.add(meta.uid)
            log.warning("batch pod evicted", pod=meta.key, reason=why)
            self._cluster.recorder.record(PODS, meta, "Warning", "BatchEvicted", f"Evicted: {why}")
        elif block.reason != API_SERVER:
            text = f"Not evicted, though {why}. The cause: {block.text}"
            self._cluster.recorder.record(PODS, meta, "Warning", "BatchEvictionBlocked", text)
        self._note(Decision(timestamp(time.time()), meta.key, shortage.resource, outcome, why))
        return block

    def _note(self, decision: Decision) -> None:
        """A refusal that is repeated takes one place, and pushes no eviction out."""
        for old in [d for d in self.decisions if d.pod == decision.pod and d.outcome != "evicted"]:
            self.decisions.remove(old)
        self.decisions.append(decision)

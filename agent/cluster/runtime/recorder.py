"""Record Events without ever blocking or failing the caller.

As in client-go: a repeat raises the count of the first Event, many different messages for one
reason merge into one, and each object gets a burst and then a trickle. What does not fit is
dropped and counted.
"""

import asyncio
import random
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, Literal, TypeVar

import msgspec

from agent.aio.rate_limit import TokenBucket
from agent.cluster.client import FIELD_MANAGER, Client
from agent.cluster.errors import ApiError, ConflictError, NotFoundError, UnavailableError
from agent.cluster.kinds import EVENTS, Json, Kind
from agent.cluster.records import Meta, Record, timestamp
from agent.notice import Notice
from agent.telemetry.metrics import Metrics

V = TypeVar("V")

# All of these are client-go's.
QUEUE_SIZE = 1000
TRIES, RETRY_SECONDS = 12, 10.0
MERGE_AT_MESSAGES, MERGE_GAP_SECONDS = 10, 600.0
BURST, REFILL_SECONDS = 25, 300.0
TABLE_SIZE = 4096
MAX_MESSAGE_BYTES = 1024


class _Subject(Record, frozen=True, omit_defaults=True):
    api_version: str
    kind: str
    name: str
    namespace: str = ""
    uid: str = ""


class _Occurrence(msgspec.Struct, frozen=True):
    subject: _Subject
    type: str
    reason: str
    message: str
    at: str


class _Series(msgspec.Struct):
    """One Event object, and how often it has happened."""

    name: str
    first_at: str
    count: int = 0
    stored: bool = False


class _Similar(msgspec.Struct):
    messages: set[str] = set()
    last_at: float = 0.0


class _Table(Generic[V]):
    """A mapping that forgets the least recently used."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        if key not in self._values:
            self._values[key] = make()
            if len(self._values) > TABLE_SIZE:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]


class Recorder:
    def __init__(self, client: Client, metrics: Metrics) -> None:
        self._client = client
        self._queue: asyncio.Queue[_Occurrence] = asyncio.Queue(QUEUE_SIZE)
        self._similar: _Table[_Similar] = _Table()
        self._series: _Table[_Series] = _Table()
        self._budgets: _Table[TokenBucket] = _Table()
        self._failure = Notice("event not written", field="error")
        self._outcomes = metrics.counter(
            "events_total", "Kubernetes Events: written, throttled, dropped or failed.", ["outcome"]
        )

    def record(
        self,
        kind: Kind,
        about: Meta,
        type_: Literal["Normal", "Warning"],
        reason: str,
        message: str,
    ) -> None:
        subject = _Subject(kind.api_version, kind.name, about.name, about.namespace, about.uid)
        message = message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
        now = timestamp(time.time())
        try:
            self._queue.put_nowait(_Occurrence(subject, type_, reason, message, now))
        except asyncio.QueueFull:
            self._outcomes.labels("dropped").inc()

    async def run(self, host: str) -> None:
        """Write what is recorded, as coming from the node `host`."""
        while True:
            event = await self._queue.get()
            series, event = self._correlate(event)
            budget = self._budgets.get(
                (event.subject, event.type), lambda: TokenBucket(1 / REFILL_SECONDS, BURST)
            )
            outcome = await self._deliver(series, event, host) if budget.take() else "throttled"
            self._outcomes.labels(outcome).inc()

    def _correlate(self, event: _Occurrence) -> tuple[_Series, _Occurrence]:
        key: tuple[Hashable, ...] = (event.subject, event.type, event.reason)
        similar, now = self._similar.get(key, _Similar), time.monotonic()
        if now - similar.last_at > MERGE_GAP_SECONDS:
            similar.messages.clear()
        similar.last_at = now
        if len(similar.messages) < MERGE_AT_MESSAGES:
            similar.messages.add(event.message)
        if len(similar.messages) < MERGE_AT_MESSAGES:
            key += (event.message,)
        else:
            merged = f"(combined from similar events): {event.message}".encode()
            message = merged[:MAX_MESSAGE_BYTES].decode(errors="ignore")
            event = msgspec.structs.replace(event, message=message)
        # The suffix must fit into the 253 characters of a name.
        name = f"{event.subject.name[:230].rstrip('.-')}.{time.time_ns():x}"
        series = self._series.get(key, lambda: _Series(name, event.at))
        series.count += 1
        return series, event

    async def _deliver(self, series: _Series, event: _Occurrence, host: str) -> str:
        for attempt in range(TRIES):
            try:
                await self._write(series, event, host)
            except ApiError as error:
                self._failure.set(str(error), reason=event.reason)
                if not isinstance(error, UnavailableError):
                    break
                # The first wait is random, so that all nodes do not return at the same moment.
                await asyncio.sleep(RETRY_SECONDS * (1 if attempt else random.random()))
            else:
                self._failure.clear()
                return "written"
        return "failed"

    async def _write(self, series: _Series, event: _Occurrence, host: str) -> None:
        namespace = event.subject.namespace or "default"
        latest = {"count": series.count, "lastTimestamp": event.at, "message": event.message}
        if series.stored:
            with suppress(NotFoundError):  # Events expire, by default after an hour.
                await self._client.patch(EVENTS, series.name, latest, namespace=namespace)
                return
        body: Json = {
            **latest,
            "metadata": {"name": series.name},
            "involvedObject": msgspec.to_builtins(event.subject),
            "type": event.type,
            "reason": event.reason,
            "firstTimestamp": series.first_at,
            "source": {"component": FIELD_MANAGER, "host": host},
            "reportingComponent": FIELD_MANAGER,
            "reportingInstance": host,
        }
        with suppress(ConflictError):  # An earlier try arrived, and only its answer was lost.
            await self._client.create(EVENTS, body, namespace=namespace)
        series.stored = True

"""Leader election on a Lease, compatible with client-go's.

Clocks are never compared between hosts: a Lease has run out when we have seen it unchanged for its
own duration. A leader stops its work `RENEW_SECONDS` after it began its last good renewal, which
is well before anybody else may start. The election has connections of its own, so it never waits
behind other requests, and can still release the Lease while the rest of the agent shuts down.
"""

import asyncio
import random
import socket
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import structlog

from agent.cluster.client import Client, connect
from agent.cluster.connection import Connection
from agent.cluster.errors import ApiError, ConflictError, NotFoundError
from agent.cluster.kinds import LEASES, Json
from agent.notice import Notice
from agent.telemetry.metrics import Metrics

log = structlog.get_logger()

# client-go's defaults.
LEASE_SECONDS, RENEW_SECONDS, RETRY_SECONDS = 15, 10.0, 2.0
# client-go waits up to 2.2 periods; less leaves room to take over a released Lease within 5 s.
RETRY_JITTER = 1.5
# Half of the 2 s that the agent has to end after SIGTERM.
RELEASE_SECONDS = 1.0

Work = Callable[[], Coroutine[Any, Any, None]]


class Election:
    def __init__(
        self,
        kubeconfig: Path | None,
        shared: Connection,
        namespace: str,
        name: str,
        metrics: Metrics,
    ) -> None:
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self.leading = False
        self.problem = "waiting for credentials"
        """Why the last attempt got no answer; empty if it got one."""
        self._kubeconfig = kubeconfig
        self._shared = shared
        self._namespace, self._name = namespace, name
        self._failure = Notice("lease attempt failed", field="error", lease=name)
        self._lease: Json = {}
        self._changed_at = 0.0
        self._gauge = metrics.gauge(
            "leader", "1 while this agent holds the Lease, 0 while it stands by.", ["lease"]
        )

    @property
    def holder(self) -> str:
        """Who held the Lease when we last looked."""
        return self._spec.get("holderIdentity") or ""

    @property
    def _spec(self) -> Json:
        return self._lease.get("spec") or {}

    async def run(self, work: Work) -> None:
        """Run `work()` whenever we lead, and cancel it when we no longer do.

        Ends only if `work` ends or raises, or by cancellation; the Lease is then released.
        """
        self._set_leading(False)
        try:
            await self._shared.opened()
            async with connect(self._kubeconfig) as client:
                try:
                    await self._campaign(client, work)
                finally:
                    await self._release(client)
        finally:
            self._gauge.remove(self._name)

    async def _campaign(self, client: Client, work: Work) -> None:
        while True:
            began = time.monotonic()
            if await self._attempt(client):
                if await self._lead(client, work, began):
                    return
                log.warning("lease lost", lease=self._name, problem=self.problem or self.holder)
            await asyncio.sleep(RETRY_SECONDS * random.uniform(1, RETRY_JITTER))

    async def _lead(self, client: Client, work: Work, renewed_at: float) -> bool:
        """True if the work ended by itself, False if the Lease was lost. The work has stopped."""
        log.info("lease acquired", lease=self._name, identity=self.identity)
        self._set_leading(True)
        try:
            async with asyncio.TaskGroup() as group:
                working = group.create_task(work())
                renewing = group.create_task(self._renew(client, renewed_at))
                working.add_done_callback(lambda _: renewing.cancel())
                renewing.add_done_callback(lambda _: working.cancel())
        finally:
            self._set_leading(False)
        return not working.cancelled()

    async def _renew(self, client: Client, renewed_at: float) -> None:
        """Return when the Lease is lost."""
        with suppress(TimeoutError):
            while self.holder == self.identity:
                async with asyncio.timeout(renewed_at + RENEW_SECONDS - time.monotonic()):
                    await asyncio.sleep(RETRY_SECONDS)
                    began = time.monotonic()
                    if await self._attempt(client):
                        renewed_at = began

    async def _attempt(self, client: Client) -> bool:
        problem, held = "", False
        try:
            async with asyncio.timeout(RENEW_SECONDS / 2):
                held = await self._acquire(client)
        except ConflictError:
            pass  # Another candidate was faster.
        except (ApiError, TimeoutError) as error:
            problem = str(error) or f"no answer about Lease {self._namespace}/{self._name}"
        self._failure.set(problem)
        self.problem = problem
        return held

    async def _acquire(self, client: Client) -> bool:
        if self.leading:
            with suppress(ConflictError, NotFoundError):
                self._observe(await client.update(LEASES, self._our_lease()))
                return True
        try:
            self._observe(await client.get(LEASES, self._name, namespace=self._namespace))
        except NotFoundError:
            # Whoever held a Lease that was deleted is still at work, and will make it anew.
            if self._held_by_another():
                return False
            self._lease = {"metadata": {"name": self._name, "namespace": self._namespace}}
            self._observe(await client.create(LEASES, self._our_lease(), namespace=self._namespace))
            return True
        if self._held_by_another():
            return False
        self._observe(await client.update(LEASES, self._our_lease()))
        return True

    def _held_by_another(self) -> bool:
        duration = self._spec.get("leaseDurationSeconds") or 0
        valid = time.monotonic() < self._changed_at + duration
        return valid and self.holder not in ("", self.identity)

    def _observe(self, lease: Json) -> None:
        if lease.get("spec") != self._lease.get("spec"):
            self._changed_at = time.monotonic()
        self._lease = lease

    def _our_lease(self) -> Json:
        now = _timestamp()
        spec = self._spec | {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": now,
        }
        if self.holder != self.identity:
            transitions = self._spec.get("leaseTransitions", 0) + 1 if self._spec else 0
            spec |= {"acquireTime": now, "leaseTransitions": transitions}
        return self._lease | {"spec": spec}

    async def _release(self, client: Client) -> None:
        if self.holder != self.identity:
            return
        try:
            async with asyncio.timeout(RELEASE_SECONDS):
                # A renewal that was cancelled in flight may have arrived all the same.
                self._observe(await client.get(LEASES, self._name, namespace=self._namespace))
                if self.holder == self.identity:
                    free = {"holderIdentity": "", "leaseDurationSeconds": 1}
                    spec = self._spec | free | {"renewTime": _timestamp()}
                    self._observe(await client.update(LEASES, self._lease | {"spec": spec}))
                    log.info("lease released", lease=self._name)
        except (ApiError, TimeoutError) as error:
            log.warning("lease left to run out", lease=self._name, error=str(error) or "timed out")

    def _set_leading(self, leading: bool) -> None:
        self.leading = leading
        self._gauge.labels(self._name).set(leading)


def _timestamp() -> str:
    """The server refuses anything but exactly six digits of fraction."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

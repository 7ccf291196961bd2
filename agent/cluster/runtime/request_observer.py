"""Counts and times the requests to the API server, and keeps recent failures for the report."""

import time

from agent.cluster.client import Call
from agent.cluster.errors import ApiError, ForbiddenError, UnavailableError
from agent.telemetry.metrics import Metrics

# Longer than any retry delay, so a call that keeps failing stays in the report.
PROBLEM_SHOWN_SECONDS = 120.0


class RequestObserver:
    def __init__(self, metrics: Metrics) -> None:
        self._problems: dict[str, tuple[float, str]] = {}
        self._requests = metrics.counter(
            "api_requests_total", "Requests to the API server.", ["verb", "resource", "outcome"]
        )
        self._durations = metrics.histogram(
            "api_request_duration_seconds", "Time until the API server answered.", ["verb"]
        )

    def observe(self, call: Call, error: ApiError | None, seconds: float) -> None:
        now = time.monotonic()
        if isinstance(error, UnavailableError):
            outcome = "unavailable"
            self._problems["server"] = now, str(error)
        else:
            self._problems.pop("server", None)
            self._problems.pop(str(call), None)
            outcome = "rejected" if error else "ok"
        if isinstance(error, ForbiddenError):
            outcome = "forbidden"
            self._problems[str(call)] = now, f"{error}; see `device-agent manifests`"
        self._requests.labels(call.verb, call.resource, outcome).inc()
        self._durations.labels(call.verb).observe(seconds)

    def recent_problems(self) -> list[str]:
        recent = time.monotonic() - PROBLEM_SHOWN_SECONDS
        return [problem for at, problem in self._problems.values() if at > recent]

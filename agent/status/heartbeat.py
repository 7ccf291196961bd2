"""Shows that the loop turns: measures its lag, feeds systemd's watchdog, keeps its status line."""

import asyncio
from collections.abc import Callable

from agent.host.systemd import Systemd
from agent.telemetry.metrics import Metrics

BEAT_SECONDS = 4.0


class Heartbeat:
    def __init__(self, systemd: Systemd, summary: Callable[[], str], metrics: Metrics) -> None:
        self._systemd = systemd
        self._summary = summary
        self._lag = metrics.histogram("event_loop_lag_seconds", "How late the loop ran a timer.")

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        watchdog = self._systemd.watchdog_seconds
        period = min(BEAT_SECONDS, watchdog / 3) if watchdog else BEAT_SECONDS
        shown = ""
        while True:
            if watchdog:
                self._systemd.alive()
            due = loop.time() + period
            await asyncio.sleep(period)
            self._lag.observe(max(loop.time() - due, 0))
            if (summary := self._summary()) != shown:
                self._systemd.status(shown := summary)

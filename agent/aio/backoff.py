"""Growing delays between attempts."""

import random
import time


class Backoff:
    """Doubles from `first` to `limit`, and starts over after `calm` seconds without a failure.

    `jitter` is the largest share that is added at random, to keep many clients out of step.
    """

    def __init__(self, first: float, limit: float, *, calm: float = 120, jitter: float = 0) -> None:
        self._first, self._limit, self._calm, self._jitter = first, limit, calm, jitter
        self._delay = first
        self._retried_at = 0.0

    def next(self) -> float:
        """Note a failure, and say how long to wait."""
        now = time.monotonic()
        if now - self._retried_at > self._calm:
            self.reset()
        delay = self._delay * (1 + self._jitter * random.random())
        self._delay = min(self._delay * 2, self._limit)
        self._retried_at = now + delay
        return delay

    def reset(self) -> None:
        self._delay = self._first

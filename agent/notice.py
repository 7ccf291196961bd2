"""Logs a problem when it appears or changes, and not each time a loop meets it again."""

from typing import Any, Literal

import structlog


class Notice:
    """What is wrong with one thing right now. Each text is logged as `field` of `event`."""

    def __init__(self, event: str, *, field: str = "reason", **context: object) -> None:
        self.texts: tuple[str, ...] = ()
        self._event, self._field, self._context = event, field, context

    @property
    def text(self) -> str:
        """Empty while nothing is wrong."""
        return "; ".join(self.texts)

    def set(
        self, *texts: str, level: Literal["info", "warning", "error"] = "warning", **fields: Any
    ) -> None:
        """Replace the texts, and log those that are new. An empty one counts as none."""
        before, self.texts = self.texts, tuple(filter(None, texts))
        for text in self.texts:
            if text not in before:
                say = getattr(structlog.get_logger(), level)
                say(self._event, **self._context, **fields, **{self._field: text})

    def clear(self) -> None:
        self.texts = ()

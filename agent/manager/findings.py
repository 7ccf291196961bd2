"""What a check of `doctor` has found."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "problem"]
"""A problem keeps pods from their devices, or will at the next reboot. A warning may be meant."""

_LAST_RESORT = "see `journalctl -u device-agent`"


class Finding(Struct, frozen=True):
    check: str
    level: Level
    message: str
    remedy: str = ""


class Check:
    """Makes the findings of one subject, from text that reads "cause; remedy" as our errors do."""

    def __init__(self, name: str) -> None:
        self._name = name

    def ok(self, message: str) -> Finding:
        return Finding(self._name, "ok", message)

    def warning(self, text: str, remedy: str = "") -> Finding:
        return Finding(self._name, "warning", *_split(text, remedy))

    def problem(self, text: str, remedy: str = "") -> Finding:
        return Finding(self._name, "problem", *_split(text, remedy))


def _split(text: str, remedy: str) -> tuple[str, str]:
    if remedy:
        return text, remedy
    cause, _, remedy = text.partition("; ")
    return cause, remedy or _LAST_RESORT


def must_fix(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "problem" for finding in findings)

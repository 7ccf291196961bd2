"""What a check has found, and how that is shown."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from agent.telemetry.terminal import Line, Style, paint

Level = Literal["ok", "warning", "problem"]
"""A problem keeps pods from their devices, or will at the next reboot. A warning may be meant."""

_STYLES: dict[Level, Style] = {"ok": "green", "warning": "yellow", "problem": "red"}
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


def render_findings(findings: Sequence[Finding], *, colour: bool) -> str:
    return paint([*_table(findings), [], [(_verdict(findings), "bold")]], colour=colour)


def _table(findings: Sequence[Finding]) -> Iterator[Line]:
    width = max((len(finding.check) for finding in findings), default=0)
    for finding in findings:
        level = (f"{finding.level:7}", _STYLES[finding.level])
        yield [level, f"  {finding.check:{width}}  {finding.message}"]
        if finding.remedy:
            yield [f"{'':7}  {'':{width}}  ", (f"-> {finding.remedy}", "bold")]


def _verdict(findings: Sequence[Finding]) -> str:
    levels = [finding.level for finding in findings]
    counts = [
        f"{count} {level}{'' if count == 1 else 's'}"
        for level in ("problem", "warning")
        if (count := levels.count(level))
    ]
    return f"Found {' and '.join(counts)}." if counts else "Found nothing to fix."

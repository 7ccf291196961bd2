"""Sends structlog's entries, and those of our libraries, to stderr as text or JSON."""

import contextlib
import logging
import os
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from agent.telemetry.settings import LogSettings
from agent.telemetry.stderr import STDERR

_LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}  # syslog's numbers

# Changed in place, so that a reload also reaches the loggers that are bound already.
_processors: list[Processor] = []


def configure_logging(settings: LogSettings) -> None:
    journal, terminal = _is_journal(), sys.stderr.isatty()
    as_text = settings.format == "console" or (settings.format == "auto" and (journal or terminal))

    def drop_below_level(_logger: Any, _method: str, entry: EventDict) -> EventDict:
        if _LEVELS[entry["level"]] > _LEVELS[settings.level]:
            raise structlog.DropEvent
        return entry

    steps: list[Processor] = [structlog.processors.add_log_level, drop_below_level]
    if not (journal and as_text):  # the journal has a clock of its own
        steps.append(structlog.processors.TimeStamper(fmt="iso", utc=True))
    steps.append(structlog.processors.format_exc_info)
    if as_text:
        colours = terminal and not os.environ.get("NO_COLOR")
        plain = structlog.dev.plain_traceback
        steps += [_tame, structlog.dev.ConsoleRenderer(colors=colours, exception_formatter=plain)]
    else:
        steps.append(structlog.processors.JSONRenderer(default=str))
    _processors[:] = steps
    structlog.configure(
        processors=_processors,
        logger_factory=lambda *_: _Writer(journal),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Bridge()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _is_journal() -> bool:
    with contextlib.suppress(OSError, ValueError):
        stderr = os.fstat(sys.stderr.fileno())
        return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    return False


def _tame(_logger: Any, _method: str, entry: EventDict) -> EventDict:
    """Keep text from outside, such as a tool's stderr, from steering the terminal."""
    for key, value in entry.items():
        if key != "exception" and isinstance(value, str) and not value.isprintable():
            entry[key] = repr(value)[1:-1]
    return entry


class _Writer:
    """Under journald each line carries its priority, or it would be an entry at `info`."""

    def __init__(self, journal: bool) -> None:
        self._journal = journal

    def __getattr__(self, level: str) -> Any:
        prefix = f"<{_LEVELS.get(level, 3)}>" if self._journal else ""

        def write(text: str) -> None:
            STDERR.write("".join(f"{prefix}{line}\n" for line in text.split("\n")))

        return write


class _Bridge(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log = structlog.get_logger()
        say = log.error if record.levelno >= logging.ERROR else log.warning
        error = record.exc_info[1] if record.exc_info else None
        if type(error).__module__ == "aiohttp.http_exceptions":
            log.debug("malformed HTTP request", error=type(error).__name__)  # anyone can send one
        else:
            say(record.getMessage(), logger=record.name, exc_info=error)

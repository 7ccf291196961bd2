"""Text for a terminal. Names and reasons come from drivers and users, so none is trusted."""

import os
from collections.abc import Sequence
from typing import Literal, TextIO

Style = Literal["", "bold", "faint", "red", "green", "yellow"]
Span = tuple[str, Style]
Line = Sequence[str | Span]

_CODES: dict[Style, int] = {"bold": 1, "faint": 2, "red": 31, "green": 32, "yellow": 33}


def takes_escapes(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: TextIO) -> bool:
    return takes_escapes(stream) and not os.environ.get("NO_COLOR")


def printable(text: str) -> str:
    """Write out what a terminal would obey: escapes, line ends, changes of direction."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def paint(lines: Sequence[Line], *, colour: bool) -> str:
    return "\n".join("".join(_paint(span, colour) for span in line).rstrip() for line in lines)


def _paint(span: str | Span, colour: bool) -> str:
    if isinstance(span, str):
        return printable(span)
    text, style = printable(span[0]), span[1]
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour and style and text else text

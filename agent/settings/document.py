"""Reads a YAML file as people save it, into nodes that still know their lines.

Nothing is constructed here, so no tag runs code and `no` or `010` mean nothing yet.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from agent.errors import ConfigError

MAX_BYTES = 2**20
MAX_NODES = 20_000  # with aliases expanded; a large real configuration has a few hundred
MAX_DEPTH = 32
MAX_VALUE_LENGTH = 4096  # the longest path; an alias repeats the work of reading its value

# Editors and web pages put these where the author typed a plain space, or nothing.
_SPACES = "\t\xa0\u2007\u202f"
_INVISIBLE = str.maketrans("", "", "\u200b\ufeff")


class _Loader(yaml.SafeLoader):
    """Takes each of `_SPACES` for a space between values, and keeps it inside one.

    PyYAML finds a value's ends with `peek`, and copies what lies between them unchanged.
    """

    _in_quotes = False

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        return " " if character in _SPACES and not self._in_quotes else character

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        self._in_quotes = True
        token: yaml.ScalarToken = super().scan_flow_scalar(style)
        self._in_quotes = False
        return token


def read_document(path: Path) -> yaml.Node | None:
    """Return the root, None for an empty file. Raise FileNotFoundError or `ConfigError`."""
    text = _read_text(path)
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r" *\t\s*[^\s#]", line):
            raise ConfigError(f"{path}:{number}: indented with a tab; YAML allows only spaces")
    try:
        _check_size(text, path)
        loader = _Loader(text)
        loader.name = str(path)  # each node then knows its file
        roots = [root for root in _documents(loader) if not is_null(root)]
    except yaml.YAMLError as error:
        raise ConfigError(_explain(error, text, path)) from None
    if len(roots) > 1:
        where = f"{path}:{roots[1].start_mark.line + 1}"
        raise ConfigError(f"{where}: a second YAML document; remove the --- line before it")
    return roots[0] if roots else None


def _documents(loader: _Loader) -> Iterator[yaml.Node]:
    while loader.check_node() and (root := loader.get_node()):
        yield root


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == "tag:yaml.org,2002:null"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; name a file that you may read") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than 1 MiB; check that this is the configuration file")
    # YAML has JSON's encodings. PyYAML's own decoding would refuse a file for a comment in Latin-1.
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
    return text.translate(_INVISIBLE).rstrip("\x1a")  # DOS ends a file with Ctrl-Z


def _check_size(text: str, path: Path) -> None:
    """Count the nodes from the event stream, before anything is built or expanded."""
    total = 0
    anchored: dict[str, int] = {}  # the nodes that an alias stands for
    opened: list[tuple[str | None, int]] = []
    for event in _events(text, path):
        if isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_NODES + 1 if inside_itself else anchored.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor or ""] = total - before
        else:
            total += 1
        if total > MAX_NODES or len(opened) > MAX_DEPTH:
            raise ConfigError(
                f"{_place(event, path)}: too many or too deeply nested values, counting what "
                "aliases expand to; write the settings out plainly"
            )


def _events(text: str, path: Path) -> Iterator[yaml.Event]:
    """Parse, and refuse what no setting can be."""
    loader = _Loader(text)
    while True:
        try:
            event = loader.get_event()  # type: ignore[no-untyped-call]
        except (ValueError, OverflowError):  # PyYAML lets these through, as for "\U00110000"
            raise ConfigError(
                f"{path}:{loader.line + 1}: a number or escape is out of range; "
                "remove it, or put the value in single quotes"
            ) from None
        if event is None:
            return
        value = getattr(event, "value", "")
        if "\ufffd" in value:
            raise ConfigError(
                f"{_place(event, path)}: this is not UTF-8 text; save the file as UTF-8"
            )
        if len(value) > MAX_VALUE_LENGTH:
            raise ConfigError(
                f"{_place(event, path)}: a value of more than {MAX_VALUE_LENGTH} characters; "
                "look for a quote that is not closed"
            )
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
            raise ConfigError(
                f"{_place(event, path)}: the tag {tag[:40]!r} means nothing here; "
                "write the value itself, in quotes if it starts with '!'"
            )
        yield event


def _place(event: yaml.Event, path: Path) -> str:
    return f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"


def _explain(error: yaml.YAMLError, text: str, path: Path) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return (
            f"{path}:{line}: this is not UTF-8 text that YAML allows, as it holds "
            f"U+{error.character:04X}; remove that character, or save the file as UTF-8"
        )
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return f"{path}: not YAML: {str(error).splitlines()[0]}"
    cause = " ".join(filter(None, [error.context, error.problem]))
    remedy = "check the indentation, and quote values that hold ':' or start with '*'"
    return f"{path}:{error.problem_mark.line + 1}: not valid YAML ({cause}); {remedy}"

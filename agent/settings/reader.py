"""Turns YAML nodes into typed sections, and finds every problem in one pass.

The wanted type decides what a scalar means: `"2"` is 2 for a count, `yes` is true for a switch
and stays a word for a name. An empty value is the same as an absent key. A list of words may
also be written as one comma-separated string.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml
from msgspec import inspect

from agent.errors import ConfigError
from agent.settings.document import is_null
from agent.settings.types import Section, SettingError, Size

S = TypeVar("S", bound=Section)

_TRUE = {"true", "yes", "on", "y"}
_FALSE = {"false", "no", "off", "n"}
_WHOLE = r"[+-]?[0-9]{1,18}(\.0*)?"
_DECIMAL = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_MAX_PROBLEMS = 50


class _RejectedError(Exception):
    """The value is unusable, and the reader has noted why."""


@dataclass(frozen=True)
class Reading(Generic[S]):
    settings: S
    origins: Mapping[str, str]
    """The `file:line` of each value that was written, by its key."""
    warnings: Sequence[str]
    """Values that are valid, but most likely not what was meant."""


class _Layers(yaml.MappingNode):
    """Several values for one key, each laid over the one before."""

    def __init__(self, *layers: yaml.Node) -> None:
        super().__init__("", [], layers[-1].start_mark, layers[-1].end_mark)
        self.layers: tuple[yaml.Node, ...] = tuple(
            each for one in layers for each in (one.layers if isinstance(one, _Layers) else [one])
        )


def read_settings(document: yaml.Node | None, section: type[S], *, source: str) -> S:
    """Raise `ConfigError` with one line per problem: file, line, key, cause and remedy."""
    return read_layers([document], section, source=source).settings


def read_layers(
    documents: Iterable[yaml.Node | None], section: type[S], *, source: str
) -> Reading[S]:
    """As `read_settings`, for documents that are laid over one another in this order.

    Maps merge, and a list or a value replaces the one before. An empty value changes nothing.
    """
    layers = [document for document in documents if document is not None]
    if not layers:
        return Reading(section(), {}, ())
    root = inspect.type_info(section)
    reader = _Reader(source, root)
    try:
        settings: S = reader.read(_Layers(*layers), root, "")
    except _RejectedError:
        problems = sorted(reader.problems, key=lambda problem: problem[0])
        raise ConfigError(*(text for _, text in problems[:_MAX_PROBLEMS])) from None
    return Reading(settings, reader.origins, reader.warnings)


def unwrap(kind: inspect.Type) -> inspect.Type:
    """Look through `Annotated` and `| None`."""
    while isinstance(kind, inspect.Metadata | inspect.UnionType):
        if isinstance(kind, inspect.Metadata):
            kind = kind.type
        else:
            (kind,) = (t for t in kind.types if not isinstance(t, inspect.NoneType))
    return kind


class _Reader:
    def __init__(self, source: str, root: inspect.Type) -> None:
        self._source = source
        self._root = root
        self.problems: list[tuple[tuple[bool, str, int], str]] = []
        self.origins: dict[str, str] = {}
        self.warnings: list[str] = []

    def read(self, node: yaml.Node, kind: inspect.Type, path: str) -> Any:
        kind = unwrap(kind)
        self.origins[path] = ":".join(map(str, self._place(node)))
        if isinstance(node, _Layers) and not _merges(node, kind):
            return self._uppermost(node, kind, path)
        if isinstance(kind, inspect.StructType):
            return self._section(node, kind, path)
        if isinstance(kind, inspect.VarTupleType):
            return self._sequence(node, kind.item_type, path)
        if isinstance(kind, inspect.DictType):
            return self._mapping(node, kind.value_type, path)
        if isinstance(kind, inspect.AnyType):
            return self._free_form(node, path)
        if not isinstance(node, yaml.ScalarNode):
            raise self._reject(node, path, "takes one value, not a list or a section")
        try:
            value = _scalar(node.value.strip(), kind)
        except ValueError as error:
            raise self._reject(node, path, str(error)) from None
        if isinstance(value, Size) and (doubt := value.doubt(node.value.strip())):
            self.warnings.append(f"{self.origins[path]}: {path}: {doubt}")
        return value

    def _uppermost(self, node: _Layers, kind: inspect.Type, path: str) -> Any:
        """A value that is replaced must be right too, but leaves no origin or warning."""
        below = _Reader(self._source, self._root)
        below.problems = self.problems
        for layer in node.layers[:-1]:
            below.read(layer, kind, path)
        return self.read(node.layers[-1], kind, path)

    def _place(self, node: yaml.Node) -> tuple[str, int]:
        name = node.start_mark.name  # PyYAML calls plain text "<unicode string>"
        return self._source if name.startswith("<") else name, node.start_mark.line + 1

    def _reject(self, node: yaml.Node, path: str, problem: str) -> _RejectedError:
        file, line = self._place(node)
        key = path if path.isprintable() else repr(path)
        order = (file != self._source, file, line)
        self.problems.append((order, f"{file}:{line}: {key or 'the file'}: {problem}"))
        return _RejectedError()

    def _read_all(self, items: dict[Any, tuple[yaml.Node, inspect.Type, str]]) -> dict[Any, Any]:
        """Read on after a bad value, so that the next one's problem is reported too."""
        values = {}
        for key, item in items.items():
            try:
                values[key] = self.read(*item)
            except _RejectedError:
                continue
        return values

    def _entries(self, node: yaml.Node, path: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if isinstance(node, _Layers):
            return self._laid_over(node.layers, path)
        if not isinstance(node, yaml.MappingNode):
            problem = "takes indented `key: value` lines, with a space after the colon"
            raise self._reject(node, path, problem)
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._reject(key, path, "a key must be a plain word")
            elif key.tag == "tag:yaml.org,2002:merge":
                if merged:
                    self._reject(key, _join(path, "<<"), "repeated; write one, as <<: [*a, *b]")
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(base, path) | merged
            elif key.value in entries:
                first = entries[key.value][0].start_mark.line + 1
                self._reject(key, _join(path, key.value), f"repeated from line {first}; keep one")
            else:
                entries[key.value] = (key, value)
        return merged | entries

    def _laid_over(
        self, layers: Iterable[yaml.Node], path: str
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for layer in layers:
            for name, (key, value) in self._entries(layer, path).items():
                below = entries[name][1] if name in entries else None
                if below is None or is_null(below):
                    entries[name] = key, value
                elif not is_null(value):
                    entries[name] = key, _Layers(below, value)
        return entries

    def _section(self, node: yaml.Node, kind: inspect.StructType, path: str) -> Any:
        problems_before = len(self.problems)
        fields = {field.encode_name: field for field in kind.fields}
        entries = self._entries(node, path)
        given = {}
        for name, (key, value) in entries.items():
            if len(self.problems) > _MAX_PROBLEMS:
                raise _RejectedError  # no more would be shown
            if name not in fields:
                problem = _unknown_key(name, list(fields), path) + _misplaced(name, self._root)
                problem = next(_respelt(name, self._root, ""), problem)
                self._reject(key, _join(path, name), problem)
            elif not is_null(value):
                given[fields[name].name] = (value, fields[name].type, _join(path, name))
        for name, field in fields.items():
            if field.required and field.name not in given:
                self._reject(node, _join(path, name), "is required; add it")
        values = self._read_all(given)
        if len(self.problems) > problems_before:
            raise _RejectedError
        try:
            return kind.cls(**values)
        except ValueError as error:
            name = error.key if isinstance(error, SettingError) else ""
            where = entries.get(re.split(r"[.\[]", name)[0], (node,))[0]
            raise self._reject(where, _join(path, name), str(error)) from None

    def _sequence(self, node: yaml.Node, kind: inspect.Type, path: str) -> tuple[Any, ...]:
        if isinstance(node, yaml.SequenceNode):
            items = [item for item in node.value if not is_null(item)]
        elif isinstance(node, yaml.ScalarNode) and not isinstance(unwrap(kind), inspect.StructType):
            words = [word for word in node.value.split(",") if word.strip()]
            items = [yaml.ScalarNode("", word, node.start_mark, node.end_mark) for word in words]
        else:
            raise self._reject(node, path, "takes a list; start each entry with `- `")
        values = self._read_all({i: (item, kind, f"{path}[{i}]") for i, item in enumerate(items)})
        if len(values) < len(items):
            raise _RejectedError
        return tuple(values.values())

    def _mapping(self, node: yaml.Node, kind: inspect.Type, path: str) -> dict[str, Any]:
        problems_before = len(self.problems)
        entries = self._entries(node, path).items()
        values = self._read_all(
            {name: (v, kind, _join(path, name)) for name, (_, v) in entries if not is_null(v)}
        )
        if len(self.problems) > problems_before:
            raise _RejectedError
        return values

    def _free_form(self, node: yaml.Node, path: str) -> Any:
        """With no type to go by, read what JSON would: lists, objects, numbers, booleans, text."""
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, inspect.AnyType(), path)
        if isinstance(node, yaml.SequenceNode):
            return list(self._sequence(node, inspect.AnyType(), path))
        plain = {"bool": inspect.BoolType(), "int": inspect.IntType(), "float": inspect.FloatType()}
        kind = plain.get(node.tag.rpartition(":")[2])
        return self.read(node, kind, path) if kind else node.value


def _merges(node: _Layers, kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.AnyType):
        return all(isinstance(layer, yaml.MappingNode) for layer in node.layers)
    return isinstance(kind, inspect.StructType | inspect.DictType)


def _join(path: str, key: str) -> str:
    return ".".join(filter(None, [path, key]))


def _unknown_key(name: str, known: list[str], path: str) -> str:
    import difflib  # only a bad file pays for it

    by_case = {key.lower(): key for key in known}
    (nearest,) = difflib.get_close_matches(name.lower()[:100], by_case, n=1, cutoff=0)
    return (
        f"unknown key; the nearest is {_join(path, by_case[nearest])} (known: {', '.join(known)})"
    )


def _respelt(name: str, kind: inspect.Type, path: str) -> Iterator[str]:
    """Point from a key that was pasted from another program's file, wherever it was put."""
    kind = unwrap(kind)
    if isinstance(kind, inspect.StructType) and issubclass(kind.cls, Section):
        if ours := kind.cls.other_spellings.get(name):
            yield f"unknown key, from another program's configuration; set {_join(path, ours)}"
        for field in kind.fields:
            yield from _respelt(name, field.type, _join(path, field.encode_name))


def _misplaced(name: str, root: inspect.Type) -> str:
    """A key that is spelt right has most often just lost its indentation."""
    homes = [path for path in _key_paths(root, "") if path.rpartition(".")[2] == name]
    if not 0 < len(homes) <= 2:  # a key like `enabled` could be anybody's
        return ""
    return f"; if you mean {' or '.join(homes)}, indent it to match"


def _key_paths(kind: inspect.Type, path: str) -> Iterator[str]:
    kind = unwrap(kind)
    if isinstance(kind, inspect.VarTupleType):
        yield from _key_paths(kind.item_type, f"{path}[]")
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield _join(path, field.encode_name)
            yield from _key_paths(field.type, _join(path, field.encode_name))


def _scalar(text: str, kind: inspect.Type) -> Any:
    if re.search("[\u2018\u2019\u201c\u201d]", text):
        raise ValueError(f'{text!r} has typographic quotes; use plain ones (") or none')
    if not all(c.isprintable() or unicodedata.category(c) == "Zs" for c in text):  # Zs: spaces
        raise ValueError(f"{text!r} holds a control character; remove it")
    match kind:
        case inspect.BoolType():
            return _switch(text)
        case inspect.IntType() | inspect.FloatType():
            return _number(text, kind)
        case inspect.LiteralType(values=choices):
            for choice in choices:
                if text.lower() == str(choice).lower():
                    return choice
            raise ValueError(f"{text!r} is not known; use one of {', '.join(map(str, choices))}")
        case inspect.CustomType(cls=cls):
            return _path(text) if cls is Path else cls.parse(text)  # type: ignore[attr-defined]
        case inspect.StrType():
            return _text(text, kind)
    raise TypeError(f"a setting cannot be of type {kind}")


def _switch(text: str) -> bool:
    if text.lower() not in _TRUE | _FALSE:
        raise ValueError(f"{text!r} is not a switch; write true or false")
    return text.lower() in _TRUE


def _text(text: str, kind: inspect.StrType) -> str:
    if not text:
        raise ValueError("is empty; give a value or remove the key")
    if kind.pattern and not re.search(kind.pattern, text):
        raise ValueError(f"{text!r} has the wrong form; it must match {kind.pattern}")
    if kind.max_length and len(text) > kind.max_length:
        raise ValueError(f"{text!r} is too long; use at most {kind.max_length} characters")
    return text


def _path(text: str) -> Path:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an absolute path; start it with /")
    return Path(text)


def _number(text: str, kind: inspect.IntType | inspect.FloatType) -> float:
    whole = isinstance(kind, inspect.IntType)
    if re.fullmatch(r"[+-]?0[0-9]+", text):
        raise ValueError(f"{text!r} could be octal or decimal; drop the leading zero")
    if not re.fullmatch(_WHOLE if whole else _DECIMAL, text) or not math.isfinite(float(text)):
        wanted = "a whole number, like 4" if whole else "a number with a point, like 1.5"
        raise ValueError(f"{text!r} does not fit; write {wanted}")
    value = int(text.partition(".")[0]) if whole else float(text)
    for fits, wanted in (
        (kind.ge is None or value >= kind.ge, f"at least {kind.ge}"),
        (kind.gt is None or value > kind.gt, f"more than {kind.gt}"),
        (kind.le is None or value <= kind.le, f"at most {kind.le}"),
        (kind.lt is None or value < kind.lt, f"less than {kind.lt}"),
    ):
        if not fits:
            raise ValueError(f"{text} is out of range; it must be {wanted}")
    return value

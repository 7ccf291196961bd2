"""Write deploy/config.schema.json, and the table of keys in docs/configuration.md."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from agent.config import Config
from agent.settings.schema import Schema, json_schema

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/configuration.md"
TABLE_START = "<!-- `make reference` writes what follows. -->\n"
SCHEMA = json_schema(Config)


def rows(section: Schema = SCHEMA, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield each key with its default and its meaning."""
    for name, field in section["properties"].items():
        key = prefix + name
        if "properties" in field:
            yield from rows(field, f"{key}.")
            continue
        meaning = _as_markdown(field.get("description", ""))
        if choices := [f"`{choice}`" for choice in field.get("enum", ()) if choice]:
            meaning += f" One of {', '.join(choices)}."
        yield key, "required" if name in section.get("required", ()) else _default(field), meaning
        if "properties" in field.get("items", {}):
            yield from rows(field["items"], f"{key}[].")


def _as_markdown(text: str) -> str:
    """Outside backticks, a `<placeholder>` would be taken for an HTML tag and not shown."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", text)


def _default(field: Schema) -> str:
    default = field.get("default")
    if default in (None, "", (), []):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def wanted() -> dict[Path, str]:
    table = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    table += [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in rows()]
    prose = PAGE.read_text().partition(TABLE_START)[0]
    return {
        PAGE: prose + TABLE_START + "\n".join(table) + "\n",
        ROOT / "deploy/config.schema.json": json.dumps(SCHEMA, indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, content in wanted().items():
        path.write_text(content)

"""Settings as one value for each key, to show where each came from or what has changed."""

from collections.abc import Iterator
from typing import Any


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield keys as errors write them, such as `plugins.lvm.pools[0].unit`, from plain data."""
    if isinstance(value, dict) and value:
        for name, each in value.items():
            yield from flatten(each, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple) and any(isinstance(each, dict) for each in value):
        for index, each in enumerate(value):
            yield from flatten(each, f"{key}[{index}]")
    else:
        yield key, value

"""Finding a field's line. The file is parsed again for it, only when there is a mistake to report.

Only events are read, so the memory needed does not grow with the file.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

Path = tuple[str | int, ...]
_DEEPEST = 8  # no field lies deeper


def lines_around(content: bytes, entry: Path) -> dict[Path, int]:
    """The line of each path that leads to `entry` or lies in it. A path starts with the number
    of its document."""
    # JSON is YAML, but for its escaped surrogates.
    content = content.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
    events: Iterator[Any] = yaml.parse(content, yaml.CBaseLoader)
    starts = (event for event in events if type(event) is yaml.DocumentStartEvent)
    found: dict[Path, int] = {}
    try:
        for number, _ in enumerate(starts):
            if number == entry[0]:
                root = next(events)
                found[number,] = root.start_mark.line + 1
                _descend(events, root, (number,), entry, found)
                break
    except yaml.YAMLError:  # JSON also allows a few characters that YAML does not
        return {}
    return found


def _descend(
    events: Iterator[Any], start: Any, path: Path, entry: Path, found: dict[Path, int]
) -> None:
    if not isinstance(start, yaml.CollectionStartEvent):
        return
    keyed = type(start) is yaml.MappingStartEvent
    for index in count():
        if isinstance(first := next(events), yaml.CollectionEndEvent):
            return
        here = (*path, getattr(first, "value", "") if keyed else index)
        value = next(events) if keyed else first
        if len(here) <= _DEEPEST and here[: len(entry)] == entry[: len(here)]:
            found[here] = first.start_mark.line + 1
            _descend(events, value, here, entry, found)
            if len(here) <= len(entry):
                return
        else:
            _skip(events, value)


def _skip(events: Iterator[Any], event: Any) -> None:
    depth = int(isinstance(event, yaml.CollectionStartEvent))
    while depth:
        event = next(events)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)

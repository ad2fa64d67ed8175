"""From the bytes of a YAML or JSON file to plain lists, dicts and text.

Every scalar stays the text that was typed; the manifest's fields decide what it means. Lines are
not recorded: the file is parsed again for them, only when there is a mistake to report.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from scheduler.model.errors import InvalidInput
from scheduler.model.quantities import quote

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 5_000_000  # with aliases expanded

Path = tuple[str | int, ...]


class Null(str):
    """An unquoted `null`, `~` or nothing: absent as a field, but still text as a label."""


@dataclass(frozen=True)
class Document:
    data: Any
    source: str = "manifest"
    content: bytes = b""
    index: int = 0  # among the file's documents

    def where(self, path: Path) -> str:
        """`file:line` of the deepest part of `path` that the document has."""
        node = self._root
        if node is None:
            return self.source
        line = node.start_mark.line
        for part in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                marked = node = node.value[part]
            elif isinstance(node, yaml.MappingNode):
                pairs = [pair for pair in node.value if pair[0].value == part]
                if not pairs:
                    break
                marked, node = pairs[0]
            else:
                break
            line = marked.start_mark.line
        return f"{self.source}:{line + 1}"

    @cached_property
    def _root(self) -> yaml.Node | None:
        try:
            roots = list(yaml.compose_all(self.content, yaml.CBaseLoader))
        except yaml.YAMLError:  # the few JSON escapes that are not YAML
            return None
        return roots[self.index] if roots else None


def read(source: str, content: bytes) -> list[Document]:
    if len(content) > MAX_BYTES:
        raise InvalidInput(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB")
    values = (
        [_json(source, content)] if source.lower().endswith(".json") else _yaml(source, content)
    )
    return [Document(value, source, content, index) for index, value in enumerate(values)]


def _json(source: str, content: bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            _yaml(source, content)  # names the key and its line
        return mapping

    try:
        return json.loads(
            content, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=unique
        )
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{source}:{error.lineno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{source}: not UTF-8 or UTF-16 text: {error.reason}") from error
    except RecursionError as error:
        raise InvalidInput(f"{source}: nested deeper than the limit of {MAX_DEPTH}") from error


def _yaml(source: str, content: bytes) -> list[Any]:
    try:
        return list(_Builder(source, content).documents())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if "cannot start any token" in cause or "tab" in cause:
            cause += " (indent with spaces, not tabs, and quote text that starts with @, % or `)"
        raise InvalidInput(f"{source}:{line}: not valid YAML: {cause}") from error
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InvalidInput(
            f"{source}:{line}: {error.reason}; the file must be plain text, saved as UTF-8"
        ) from error


class _Builder:
    """Builds values from libyaml's events, so that limits apply before anything is expanded."""

    def __init__(self, source: str, content: bytes) -> None:
        self._source = source
        self._next: Any = yaml.CBaseLoader(content).get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def documents(self) -> Iterator[Any]:
        while (event := self._next()) is not None:
            if type(event) is yaml.DocumentStartEvent:
                self._anchors.clear()
                yield self._value(self._next(), 0)

    def _fail(self, event: Any, cause: str) -> InvalidInput:
        return InvalidInput(f"{self._source}:{event.start_mark.line + 1}: {cause}")

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._values
        value: Any
        self._values += 1
        if kind is yaml.ScalarEvent:
            value = event.value
            if value in ("", "~", "null", "Null", "NULL") and event.implicit[0]:
                value = Null(value)
            self._values += len(value) >> 4  # aliases of long text are no cheaper than many values
        elif kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise self._fail(event, f"no anchor {quote(event.anchor)} ends before this alias")
            value, size = self._anchors[event.anchor]
            self._values += size
        elif depth >= MAX_DEPTH:
            raise self._fail(event, f"nested deeper than the limit of {MAX_DEPTH}")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if self._values > MAX_VALUES:
            raise self._fail(event, f"expands to more than the limit of {MAX_VALUES:,} values")
        if kind is not yaml.AliasEvent:
            if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
                raise self._fail(event, f"quote {quote(event.tag)}: a leading ! makes a YAML tag")
            if event.anchor:
                self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key, value = self._value(event, depth), self._value(self._next(), depth)
            if not isinstance(key, str):
                raise self._fail(event, "a key must be text, not a list or a mapping")
            if key in mapping:
                raise self._fail(event, f"the key {quote(key)} is repeated")
            if key != "<<":
                mapping[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._fail(event, "<< merges only mappings")
                merged = base | merged
        return merged | mapping if merged else mapping

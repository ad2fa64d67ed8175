"""The manifest's JSON Schema. It guides editors; `berth plan --offline` has the last word."""

from typing import Any

from scheduler.model import entries
from scheduler.model.quantities import format_amount, format_duration


def json_schema() -> dict[str, Any]:
    schema = entries.Sections.model_json_schema()
    for entry in [schema, *schema["$defs"].values()]:
        for name, described in entry["properties"].items():
            _as_typed(name, described)
            if name not in entry.get("required", ()) and "anyOf" not in described:
                # A key with nothing after it is as good as left out.
                notes = {k: described.pop(k) for k in ("title", "default") if k in described}
                entry["properties"][name] = notes | {"anyOf": [described, {"type": "null"}]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "Berth manifest",
        "patternProperties": {"^x-": True},
    }


def _as_typed(name: str, described: dict[str, Any]) -> None:
    """Editors insert a default as it stands, and the stored `cpu: 100` would mean cores."""
    default = described.get("default")
    if name == "requests":
        described["default"] = {r: format_amount(r, n) for r, n in entries.DEFAULT_REQUESTS.items()}
    elif isinstance(default, float):
        described["default"] = format_duration(default)

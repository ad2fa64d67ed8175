"""Reading a manifest from text, as the CLI does from a file."""

import textwrap

import pytest

from scheduler.model import document
from scheduler.model.errors import InvalidInput
from scheduler.model.manifest import validate


def load(content, source="m.yaml"):
    if isinstance(content, str):
        content = textwrap.dedent(content).lstrip("\n").encode()
    return validate(document.read(source, content))


def task(fields):
    return load(f"tasks: [{{name: t, {fields}}}]").workloads["t"]


def refusal(content, source="m.yaml"):
    with pytest.raises(InvalidInput) as caught:
        load(content, source)
    return str(caught.value)

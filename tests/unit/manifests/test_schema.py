"""`berth schema` agrees with the validator."""

from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from scheduler.model import entries
from tests.support.command_line import invoke
from tests.support.manifests import task

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.yaml"))


@pytest.fixture(scope="module")
def validator():
    schema = invoke("schema").json
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_it_accepts_the_examples(validator, path):
    for document in yaml.safe_load_all(path.read_text()):
        validator.validate(document)


def test_it_accepts_anchors_and_empty_keys(validator):
    text = "x-a: 1\npools:\ntasks: [{name: a, env: , stop_grace: 0, ports: [80, 53/udp]}]"
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "task: []",
        "tasks: [{image: a}]",
        "tasks: [{name: a, replicas: 2}]",
        "tasks: [{name: a, strategy: random}]",
        "tasks: [{name: a, stop_grace: 10}]",
        "tasks: [{name: a, ports: [{target: 70000}]}]",
    ],
)
def test_it_refuses(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


def test_its_defaults_mean_the_default_when_typed(validator):
    fields = validator.schema["$defs"]["Task"]["properties"]
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    assert {"requests", "stop_grace"} <= defaults.keys()
    assert entries.Task(name="t", **defaults).model_dump() == task("").model_dump()

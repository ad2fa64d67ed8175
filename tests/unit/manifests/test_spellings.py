"""Manifests as people and their editors write them are read as meant."""

import json
from enum import Enum
from pathlib import PurePosixPath

import numpy
import pytest

from scheduler.model.manifest import parse
from tests.support.manifests import load, task

YAML = "tasks:\n  - name: t\n    env: {CITY: Zürich 🚢}\n"
JSON = json.dumps({"tasks": [{"name": "t", "env": {"CITY": "Zürich 🚢"}}]}, indent="\t")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("text", "source"), [(YAML, "m.yaml"), (JSON, "M.JSON")])
def test_encodings_and_line_ends(text, source, encoding, newline):
    manifest = load(text.replace("\n", newline).encode(encoding), source)
    assert manifest.workloads["t"].env == {"CITY": "Zürich 🚢"}


def test_json_and_flow_yaml_from_a_pipe():
    assert load(JSON, "<stdin>").workloads["t"].env == {"CITY": "Zürich 🚢"}
    assert list(load('{"tasks": [{name: t},]}  # YAML', "<stdin>").workloads) == ["t"]


def test_several_documents_and_empty_sections():
    manifest = load("""
        ---
        pools:
        nodes: []
        tasks: [{name: a, env: , ports: ~}]
        ---
        ---
        services: [{name: b}]
        ...
        """)
    assert list(manifest.workloads) == ["a", "b"]
    assert manifest.workloads["a"].env == {}


def test_own_keys_beat_merged_ones_and_earlier_bases_beat_later():
    entry = load("""
        x-one: &one {priority: 1, pool: one}
        x-two: &two {priority: 2, pool: two, image: two}
        tasks:
          - priority: 3
            <<: [*one, *two]
            name: t
        """).workloads["t"]
    assert (entry.priority, entry.pool, entry.image) == (3, "one", "two")


@pytest.mark.parametrize(
    "typed", ["no", "1.10", "007", "010", "22:22", "null", "~", "0x1F", "2024-01-02", "1e3", ""]
)
def test_scalars_keep_their_text(typed):
    entry = task(f"env: {{A: {typed} }}, constraints: {{a: {typed} }}")
    assert (entry.env, entry.constraints) == ({"A": typed}, {"a": [typed]})


def test_json_numbers_keep_their_text():
    manifest = load('{"tasks": [{"name": 7, "env": {"A": 1.10, "B": true}}]}', "m.json")
    assert manifest.workloads["7"].env == {"A": "1.10", "B": "true"}


def test_a_quoted_merge_key_is_an_ordinary_key():
    assert task("env: {'<<': x}").env == {"<<": "x"}


@pytest.mark.parametrize(
    ("resource", "typed", "stored"),
    [
        ("cpu", "0.5", 500),
        ("cpu", ".25", 250),
        ("cpu", "500m", 500),
        ("cpu", "0.0001", 1),
        ("cpu", "0", 0),
        ("memory", "1.5 GiB", 3 * 2**29),
        ("memory", "1gi", 2**30),
        ("memory", "2kB", 2000),
        ("memory", "1e3MB", 10**9),
        ("memory", "0.1Ki", 103),
        ("memory", "0", 0),
        ("disk", "2TB", 2 * 10**12),
        ("gpu", "010", 10),
    ],
)
def test_requests(resource, typed, stored):
    assert task(f"requests: {{{resource}: {typed}}}").requests[resource] == stored


def test_capacity_rounds_down_and_is_the_default_of_allocatable():
    text = "nodes: [{name: a.b, capacity: {cpu: 2, memory: 0.1Ki}, allocatable: {cpu: 1.0009}}]"
    assert load(text).nodes["a.b"].allocatable == {"cpu": 1000, "memory": 102}


def test_each_request_has_its_own_default():
    assert task("requests: {cpu: 2}").requests == {"cpu": 2000, "memory": 128 * 2**20}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("80", (80, None, "tcp")),
        ("22:22", (22, 22, "tcp")),
        ("53/UDP", (53, None, "udp")),
        ("'8080:80/tcp'", (80, 8080, "tcp")),
        ("{target: 010, published: 53, protocol: UDP}", (10, 53, "udp")),
    ],
)
def test_ports(typed, meant):
    (port,) = task(f"ports: [{typed}]").ports
    assert (port.target, port.published, port.protocol) == meant


@pytest.mark.parametrize(
    ("typed", "seconds"), [("0", 0), ("500ms", 0.5), ("1h30m", 5400), ("1.5 s", 1.5), ("1d", 86400)]
)
def test_durations(typed, seconds):
    assert task(f"stop_grace: {typed}").stop_grace == seconds


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sleep 10", ["sleep", "10"]),
        ("sh -c 'echo $HOME; ls *'", ["sh", "-c", "echo $HOME; ls *"]),
        ('nginx -g "daemon off;"', ["nginx", "-g", "daemon off;"]),
    ],
)
def test_a_command_as_one_line(line, words):
    assert parse({"tasks": [{"name": "t", "command": line}]}).workloads["t"].command == words


def test_constraints():
    entry = task("constraints: {zone: blue, model: [T4, A10], tier: {not: spot}}")
    assert entry.constraints == {
        "zone": ["blue"],
        "model": ["A10", "T4"],
        "tier": {"not": ["spot"]},
    }


def test_values_from_python():
    mode = Enum("Mode", {"LIVE": "live"}, type=str).LIVE
    given = {
        "name": "t",
        "command": (PurePosixPath("/bin/sleep"), 1.5),
        "count": numpy.int64(3),
        "env": {"MODE": mode, "DEBUG": False},
    }
    entry = parse({"tasks": [given]}).workloads["t"]
    assert (entry.command, entry.count) == (["/bin/sleep", "1.5"], 3)
    assert entry.env == {"MODE": "live", "DEBUG": "false"}

"""The worked examples in `tests/cases`, and what each must give."""

from itertools import permutations
from random import Random

# Task to (node, ports, devices), and the tasks that are not placed.
CASES = {
    "atlas": (
        {
            "0-existing": ("b", ["31080/tcp"], []),
            "atlas-01": ("c", ["31080/tcp"], []),
            "atlas-02": ("b", ["30000/tcp"], []),
            "atlas-03": ("c", ["30000/tcp"], []),
        },
        {
            "atlas-04": "0 of 3 nodes fit: 1 offline, 2 without label zone=green",
            "atlas-05": "0 of 3 nodes fit: 1 offline, 2 short of cpu",
            "atlas-06": "0 of 3 nodes fit: 1 offline, 1 short of cpu,"
            " 1 port 31080/tcp taken by 0-existing",
        },
    ),
    "keep-big-host-free": ({"machine-1": ("host-1", [], []), "machine-2": ("host-3", [], [])}, {}),
    "overcommit-early": (
        {f"a-small.{n}": ("host-1", [], []) for n in range(1, 7)} | {"b-large": ("host-2", [], [])},
        {"c-extra": "0 of 2 nodes fit: 2 short of cpu"},
    ),
    "tightest-fit": ({"machine": ("host-2", [], [])}, {}),
}


def reorderings(manifest):
    """Every order of its nodes, each with another order of its tasks."""
    for seed, nodes in enumerate(permutations(manifest["nodes"])):
        tasks = Random(seed).sample(manifest["tasks"], len(manifest["tasks"]))
        yield manifest | {"nodes": list(nodes), "tasks": tasks}

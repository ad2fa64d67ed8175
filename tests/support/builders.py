"""Short ways to write manifests, and to read placements back."""

from pathlib import Path

from scheduler import Client
from scheduler.model.document import read

ROOT = Path(__file__).parents[2]


def node(name, cpu=4, memory=4096, gpu=None, **fields):
    """Memory is in Mi."""
    return {"name": name, "capacity": _amounts(cpu, memory, gpu)} | fields


def workload(name, cpu=1, memory=128, gpu=None, **fields):
    """A task or a service, whichever section it is put in. Memory is in Mi."""
    return {"name": name, "requests": _amounts(cpu, memory, gpu)} | fields


def _amounts(cpu, memory, gpu):
    return {"cpu": cpu, "memory": f"{memory}Mi"} | ({"gpu": gpu} if gpu else {})


def pool(name="default", **fields):
    return {"name": name} | fields


def mount(volume, read_only=False):
    return {"volume": volume, "path": f"/{volume}", "read_only": read_only}


def load(path):
    """The manifest in a file of the checkout."""
    (document,) = read(str(path), (ROOT / path).read_bytes())
    return document.data


def offline(manifest=None, **sections):
    return Client().plan(manifest or sections, offline=True)


def planned(plan):
    """Task to (node, ports, devices), as `held` gives them."""
    return {a.task: (a.node, a.ports, plan.devices.get(a.task, [])) for a in plan.assignments}


def held(client):
    return {t.task: (t.node, t.ports, t.devices) for t in client.tasks(holding=True)}


def where(client):
    return {task.task: task.node for task in client.tasks(holding=True)}


def waiting(client):
    return {task.task: task.reason for task in client.tasks(status="pending")}

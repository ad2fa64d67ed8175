"""Zones, gangs, GPUs, preemption, holds and rebalancing, each at 5,000 nodes."""

from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.bursts import rate
from benchmarks.rig import Rig, timed, until
from benchmarks.suite import BASIC, Sample
from benchmarks.workloads import nodes, services, task, uniform

PENDING = "SELECT count(*) FROM berth.task WHERE status = 'pending' AND priority = %s"


def rules(rig: Rig) -> Iterator[Sample]:
    basic = workloads.basic()
    fleet = nodes(basic)
    for n, node in enumerate(fleet["nodes"]):
        node["labels"] = {"zone": f"z{n % 7 % 5}"}
    yield Sample(
        "spread_by over 5 zones",
        rate(rig, fleet, services(basic, spread_by="zone")),
        "/s",
        BASIC,
        at_least=0.5,
    )
    gangs = [task(f"g{n}", count=100, gang=True) for n in range(100)]
    yield Sample("gangs of 100", rate(rig, fleet, {"tasks": gangs}), "/s", BASIC, at_least=0.5)
    for node in fleet["nodes"]:
        node["capacity"]["gpu"] = 8
    requests = {"cpu": "100m", "memory": "500Mi", "gpu": 2}
    yield Sample(
        "two GPU devices each", rate(rig, fleet, services(basic, requests=requests)), "/s", BASIC
    )


def _full_of(**more: object) -> workloads.Json:
    fill = task("fill", count=20_000, requests={"cpu": 1, "memory": "500Mi"}, **more)
    return nodes(uniform(5000)) | {"tasks": [fill]}


def making_room(rig: Rig) -> Iterator[Sample]:
    large = {"cpu": 2, "memory": "500Mi"}
    with rig.cluster() as cluster:
        cluster.client.apply(_full_of(preemptible=True))
        cluster.start()
        urgent = {"tasks": [task("urgent", count=500, priority=1, requests=large)]}
        seconds = timed(
            lambda: [
                cluster.client.apply(urgent),
                until(lambda: not cluster.value(PENDING, 1), 0.05),
            ]
        )
        yield Sample("preemption, two victims each", 500 / seconds, "/s")
    with rig.cluster() as cluster:
        cluster.client.apply(_full_of() | {"pools": [{"name": "default", "hold_after": "0s"}]})
        cluster.start()
        starving = {"tasks": [task("large", requests=large)]}
        held = "SELECT count(*) FROM berth.holds"
        seconds = timed(
            lambda: [cluster.client.apply(starving), until(lambda: cluster.value(held))]
        )
        yield Sample("a node is held for a starving task", 1000 * seconds, "ms")


def rebalance(rig: Rig) -> Iterator[Sample]:
    with rig.cluster() as cluster:
        half = uniform(2500, 100)
        cluster.client.apply(nodes(half) | services(half, update={"parallelism": 10}))
        cluster.start()
        cluster.client.apply(nodes(uniform(5000)))
        moves = []
        seconds = timed(lambda: moves.extend(cluster.client.rebalance().moves))
        yield Sample(
            "rebalance after doubling the nodes: planning", len(moves) / seconds, "moves/s"
        )
        moving = "SELECT count(*) FROM berth.task WHERE move_to IS NOT NULL AND ended_at IS NULL"
        seconds = timed(lambda: until(lambda: not cluster.value(moving), 0.1))
        yield Sample("rebalance after doubling the nodes: moving", len(moves) / seconds, "moves/s")

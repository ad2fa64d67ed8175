"""`plan` on a cluster that is in use says what `apply` then does, and writes nothing."""

import pytest

from tests.support.builders import held, node, planned, pool, workload
from tests.support.waiting import until

WEB = workload("web", replicas=3, ports=[80])


@pytest.mark.parametrize(
    "manifest",
    [
        {"services": [WEB | {"replicas": 5}]},
        {"services": [WEB | {"replicas": 1}], "tasks": [workload("job", cpu=2)]},
        {"nodes": [node("c", cpu=6)]},
        {"nodes": [node("a", cpu=8)]},
        {"pools": [pool(overcommit={"cpu": 2})]},
        {"pools": [pool(strategy="best-fit")], "tasks": [workload("job", count=2)]},
    ],
    ids=["scale up", "scale down", "new node", "larger node", "overcommit", "strategy"],
)
def test_plan_then_apply(client, apply, manifest):
    apply(nodes=[node("a"), node("b")], services=[WEB], tasks=[workload("big", cpu=6)])
    before, events = held(client), client.events()
    plan = client.plan(manifest)
    assert client.events() == events
    apply(**manifest)
    assert plan.assignments
    gone = {displaced.task for displaced in plan.displaced}
    assert held(client) == {n: at for n, at in before.items() if n not in gone} | planned(plan)


def test_scaling_a_halted_service_plans_the_revision_that_worked(client, apply):
    web = workload("web", replicas=2, command=["serve"], update={"on_failure": "halt"})
    apply(nodes=[node("a", cpu=8)], services=[web])
    assert client.report("a", "web.1", "running") and client.report("a", "web.2", "running")
    broken = web | {"ports": [80], "update": {"on_failure": "halt", "deadline": "1ms"}}
    apply(services=[broken])
    until(lambda: apply() or client.service("web").rollout == "halted")
    scaled = {"services": [broken | {"replicas": 3}]}
    plan = client.plan(scaled)
    apply(**scaled)
    assert plan.displaced == []
    assert planned(plan) == {"web.3": held(client)["web.3"]} == {"web.3": ("a", [], [])}


def test_a_new_node_gets_its_every_node_task_after_what_came_with_it(client, apply):
    apply(nodes=[node("a", cpu=2)], services=[workload("agent", replicas="every-node")])
    manifest = {"nodes": [node("b", cpu=2), node("c", cpu=2)], "tasks": [workload("big", cpu=2)]}
    plan = client.plan(manifest)
    assert {a.task: a.node for a in plan.assignments} == {"big": "b", "agent.3": "c"}
    assert [u.task for u in plan.unplaced] == ["agent.2"]
    apply(**manifest)
    assert held(client) == {"agent.1": ("a", [], [])} | planned(plan)


def test_a_node_declared_draining_shows_its_replicas_move(client, apply):
    apply(nodes=[node("a"), node("b")], services=[workload("web")])
    manifest = {"nodes": [node("a", status="draining")]}
    plan = client.plan(manifest)
    assert [(d.task, d.node) for d in plan.displaced] == [("web.1", "a")]
    apply(**manifest)
    assert held(client) == planned(plan) == {"web.1": ("b", [], [])}

"""`explain`: node by node, the rank or the filter that refused."""

from tests.support.builders import node, where, workload


def test_a_refusal_says_what_was_asked_and_what_is_free(client, apply):
    nodes = [node("a", cpu=2), node("b", status="cordoned"), node("c")]
    tasks = [workload("first", node="c", ports=["80:80"]), workload("t", cpu=3, ports=["80:80"])]
    apply(nodes=nodes, tasks=tasks)
    assert [(v.node, v.filter, v.asked, v.free, v.reason) for v in client.explain("t").nodes] == [
        ("c", "ports", None, None, "port 80/tcp taken by first"),
        ("a", "resources", 3000, 2000, "short of cpu: asks 3, 2 free"),
        ("b", "readiness", None, None, "cordoned"),
    ]


def test_a_placed_task_does_not_stand_in_its_own_way(client, apply):
    task = workload("t", cpu=4, gpu=1, count=1, ports=["80:80"], max_per_node=1)
    apply(nodes=[node("a", gpu=1), node("b", memory=8192, gpu=1)], tasks=[task])
    explanation = client.explain("t.1")
    assert explanation.node == "b"
    assert [(v.node, v.rank) for v in explanation.nodes] == [("b", 1), ("a", 2)]


def test_a_node_whose_worker_lacks_the_driver_is_not_ready_for_the_task(client, apply, sql):
    apply(nodes=[node("a")])
    sql("UPDATE berth.node SET drivers = '{process}'")
    apply(tasks=[workload("container", image="nginx"), workload("process", command=["true"])])
    (verdict,) = client.explain("container").nodes
    assert (verdict.filter, verdict.reason) == ("readiness", "without the docker driver")
    assert where(client) == {"process": "a"}
    sql("UPDATE berth.node SET drivers = '{process,docker}'")
    apply()
    assert where(client) == {"container": "a", "process": "a"}

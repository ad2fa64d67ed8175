"""`berth node`, `volume` and `pool`, but for drains."""

import pytest

from scheduler.model.errors import InvalidInput, Refused

pytestmark = pytest.mark.usefixtures("cluster")


def test_node_list_and_show(cli):
    assert cli("node", "list").rows[1][:8] == [
        *("a", "default", "ready", "3"),
        *("300m/4", "384Mi/4Gi", "1Gi/10Gi", "gpu=1/2"),
    ]
    assert cli("node", "list", "--status", "offline").out == "No nodes.\n"
    shown = cli("node", "show", "a", "--json").json
    assert [task["task"] for task in shown["assignments"]] == ["db.1", "job.1", "job.2"]


@pytest.mark.parametrize(
    ("off", "on", "reason"),
    [("node cordon a", "node uncordon a", "1 cordoned"), ("pool pause", "pool resume", "paused")],
)
def test_stopping_placement_keeps_what_is_placed(cli, client, settle, off, on, reason):
    assert cli(*off.split()).code == 0
    client.apply({"tasks": [{"name": "new"}]})
    settle()
    assert reason in client.task("new").reason
    assert client.node("a").tasks == 3
    assert cli(*on.split()).code == 0
    settle()
    assert client.task("new").node == "a"


def test_removing_a_node_by_force_ends_its_tasks_and_unbinds_its_volumes(cli, client):
    result = cli("node", "remove", "a", "--force")
    assert (result.code, client.nodes(), client.check()) == (0, [], [])
    assert "volume data" in result.err
    assert client.task("job.1").status == "terminated"
    assert cli("volume", "list").rows[1] == ["data", "(unbound)", "no", "0"]


def test_a_volume_is_removed_once_nothing_uses_it(cli, client):
    assert cli("volume", "list").rows[1] == ["data", "a", "no", "1"]
    client.remove_service("db")
    assert cli("volume", "remove", "data").code == 0
    assert client.volumes() == []


def test_a_pool_is_removed_once_nothing_uses_it(cli, client):
    client.apply({"pools": [{"name": "p"}], "tasks": [{"name": "t", "pool": "p"}]})
    assert "in use by task t" in cli("pool", "remove", "p").err
    client.terminate_task("t")
    assert cli("pool", "remove", "p").code == 0
    assert [row[0] for row in cli("pool", "list").rows] == ["POOL", "default"]


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("node remove a", 1, "in use by 3 task"),
        ("volume remove data", 1, "in use by task db.1"),
        ("pool remove default", 1, "always exists"),
        ("node cordon x", 2, "there is no node 'x'"),
        ("node remove x", 2, "there is no node 'x'"),
        ("volume remove x", 2, "there is no volume 'x'"),
        ("pool remove x", 2, "there is no pool 'x'"),
        ("pool pause x", 2, "there is no pool 'x'"),
    ],
)
def test_a_refusal_changes_nothing(cli, contents, args, code, message):
    before = contents()
    result = cli(*args.split())
    assert (result.code, result.out) == (code, "")
    assert message in result.err
    assert contents() == before


def test_a_node_in_use_is_not_removed_under_its_live_worker(client, sql):
    a = {"name": "a", "capacity": {"cpu": 1, "memory": "1Gi"}, "status": "offline"}
    client.apply({"nodes": [a], "volumes": [{"name": "data", "node": "a"}]})
    sql("INSERT INTO berth.agent (node, last_seen_at) VALUES ('a', now())")
    with pytest.raises(Refused, match="in use by 3 task"):
        client.remove_node("a")
    sql("UPDATE berth.agent SET last_seen_at = now() - interval '1 minute'")
    assert "data" in client.remove_node("a")


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.rebalance(max_moves=-1),
        lambda client: client.drain("a", deadline=float("nan")),
        lambda client: client.event_page("junk"),
    ],
)
def test_senseless_arguments_are_refused(client, call):
    with pytest.raises(InvalidInput, match=r"negative|deadline|cursor"):
        call(client)


def test_a_url_in_place_of_a_name_does_not_show_its_password(cli):
    assert cli("task", "show", "postgresql://me:hunter2@db/x").err == (
        "error: there is no task 'postgresql://me:...@db/x'\n"
    )

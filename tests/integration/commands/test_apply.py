"""`apply` is one transaction that can be repeated, and `plan` writes nothing."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler import Client
from scheduler.model.errors import BerthError, InvalidInput

NODE = {"name": "b", "capacity": {"cpu": 1, "memory": "1Gi"}}
WHOLE = {
    "pools": [{"name": "p", "overcommit": {"cpu": 1.15}}],
    "nodes": [NODE],
    "volumes": [{"name": "v", "node": "b"}],
    "services": [{"name": "web", "replicas": 2, "env": {"A": "1"}}],
    "tasks": [{"name": "job", "count": 2}],
}


def names(client):
    return [task.task for task in client.tasks()]


def test_ids_rise_by_name_then_number_and_earlier_submissions_come_first(cli, client, file):
    one = file({"tasks": [{"name": "a-b"}, {"name": "a", "count": 10}, {"name": "Z"}]})
    two = file({"services": [{"name": "_s"}, {"name": "9"}]})
    assert cli("apply", one, two).code == 0
    client.apply({"tasks": [{"name": "0"}]})
    assert names(client) == ["9.1", "Z", "_s.1", *(f"a.{n}" for n in range(1, 11)), "a-b", "0"]


def test_applying_again_writes_nothing_and_leaves_the_input_alone(client, contents):
    given = copy.deepcopy(WHOLE)
    assert client.apply(given).tasks_created == 4
    client.terminate_task("job")
    before = contents()
    again = client.apply(given)
    assert (again.tasks_created, {change.action for change in again.changes}) == (0, {"unchanged"})
    assert (contents(), given) == (before, WHOLE)


def test_another_spelling_of_the_same_entry_is_unchanged(client):
    client.apply({"tasks": [{"name": "t", "requests": {"cpu": 0.5}, "ports": ["80"]}]})
    requests = {"memory": "128Mi", "cpu": "500m", "disk": 0}
    same = {"name": "t", "requests": requests, "ports": [{"target": 80}], "stop_grace": "10s"}
    assert client.apply({"tasks": [same]}).changes[0].action == "unchanged"


def test_what_a_file_leaves_out_is_left_alone(client, contents):
    client.apply(WHOLE)
    before = contents()
    assert client.apply({"nodes": [], "services": None}).changes == []
    assert contents() == before


@pytest.mark.parametrize("change", [{"count": 3}, {"env": {"A": "1"}}, {"priority": -1}])
def test_a_changed_task_is_refused_until_the_old_one_is_removed(client, change):
    client.apply(WHOLE)
    changed = {"tasks": [WHOLE["tasks"][0] | change]}
    with pytest.raises(InvalidInput, match="berth task remove job"):
        client.apply(changed)
    client.remove_task("job")
    assert client.apply(changed).tasks_created == change.get("count", 2)


def test_a_node_keeps_its_status_unless_the_file_states_one(client):
    client.apply({"nodes": [NODE | {"labels": {"old": "1"}}]})
    client.cordon("b")
    client.apply({"nodes": [NODE | {"labels": {"new": "1"}}]})
    assert (client.node("b").status, client.node("b").labels) == ("cordoned", {"new": "1"})
    client.apply({"nodes": [NODE | {"status": "ready"}]})
    assert client.node("b").status == "ready"


@pytest.mark.parametrize("command", ["apply", "plan"])
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{name: z, pool: defualt}", "pool: there is no pool 'defualt'; did you mean 'default'?"),
        ("{name: z, mounts: [{volume: dta, path: /d}]}", "did you mean 'data'?"),
        ("{name: z, requests: {memory: 400m}}", "did you mean 400Mi?"),
        ("{name: job}", "differs from the task of this name"),
        ("{name: db}", "a service has this name"),
    ],
)
def test_one_mistake_refuses_all_files(cli, cluster, file, contents, command, entry, message):
    good, bad = file({"nodes": [NODE]}), file(f"tasks:\n- name: fine\n- {entry}\n")
    before = contents()
    result = cli(command, good, bad)
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith(f"error: {bad}:3: tasks[1]")
    assert message in result.err
    assert contents() == before


def test_a_failure_in_the_last_write_undoes_the_first(client, sql, contents):
    sql("ALTER TABLE berth.task ADD CONSTRAINT no_job CHECK (name <> 'job.2')")
    before = contents()
    with pytest.raises(BerthError, match="no_job"):
        client.apply(WHOLE)
    assert contents() == before


@pytest.mark.parametrize("manifest", [WHOLE, {key: WHOLE[key] for key in ("services", "tasks")}])
def test_concurrent_applies_all_succeed_and_create_each_task_once(url, client, manifest):
    barrier = threading.Barrier(6)

    def apply(_):
        with Client(url) as own:
            own.pools()
            barrier.wait(60)
            return own.apply(manifest).tasks_created

    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(apply, range(6))) == [0, 0, 0, 0, 0, 4]
    assert names(client) == ["job.1", "job.2", "web.1", "web.2"]


def test_plan_writes_nothing_and_foretells_apply(cli, cluster, client, file, contents, settle):
    path = file({"services": [{"name": "web", "ports": [80]}]})
    before = contents()
    planned = cli("plan", path, "--json")
    assert contents() == before
    assert planned.json["assignments"] == [{"task": "web.1", "node": "a", "ports": ["30000/tcp"]}]
    cli("apply", path)
    settle()
    assert (client.task("web.1").node, client.task("web.1").ports) == ("a", ["30000/tcp"])


def test_plan_offline_ignores_the_cluster(cli, node, file):
    path = file({"tasks": [{"name": "t"}]})
    assert cli("plan", path).code == 0
    offline = cli("plan", path, "--offline", "--json")
    assert (offline.code, offline.json["assignments"]) == (3, [])
    assert offline.json["unplaced"][0]["reason"].startswith("0 of 0 nodes fit")


def test_apply_wait_ends_with_each_verdict(cli, node, spawn, file):
    spawn("berth", "scheduler")
    assert cli("apply", file({"tasks": [{"name": "fits"}]}), "--wait").code == 0
    big = {"requests": {"cpu": 99}}
    path = file({"tasks": [big | {"name": "w"}, big | {"name": "r", "on_no_fit": "reject"}]})
    result = cli("apply", path, "--wait")
    assert result.code == 3
    assert "0 placed, 1 waiting, 1 rejected" in result.out
    assert "short of cpu" in result.out


def test_standard_input(berth, client):
    result = berth("apply", "-", input="tasks: [{name: t}]")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "1 task created")
    assert names(client) == ["t"]


def test_an_empty_file_is_valid_but_remarked_on(cli, file):
    result = cli("apply", path := file("# nothing\n"))
    assert (result.code, result.err) == (0, f"warning: {path} is empty\n")

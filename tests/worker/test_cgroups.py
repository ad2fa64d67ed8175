"""Layouts that this machine may not have, as trees of plain files."""

import pytest

from worker.drivers import cgroups


@pytest.fixture
def discover(tmp_path):
    def build(own, mounts, directories, parent=None):
        (tmp_path / "cgroup").write_text(own)
        (tmp_path / "mountinfo").write_text(
            "".join(
                f"30 20 0:26 {root} {tmp_path / name} rw shared:4 - {kind} cgroup {options}\n"
                for name, root, kind, options in mounts
            )
        )
        for name, passed_on in directories.items():
            (tmp_path / name).mkdir(parents=True)
            (tmp_path / name / "cgroup.procs").touch()
            (tmp_path / name / "cgroup.subtree_control").write_text(passed_on)
        return cgroups.discover(parent, tmp_path)

    return build


V2 = [("v2", "/", "cgroup2", "rw")]


def test_v2_groups_are_made_beside_the_workers_own(discover, tmp_path):
    own = "0::/berth.slice/berth-worker.service\n"
    [parent] = discover(own, V2, {"v2/berth.slice": "cpu memory pids"})
    group = parent.child("task")
    group.create({"cpu": 250, "memory": 1 << 20})
    directory = tmp_path / "v2/berth.slice/task"
    assert (directory / "cpu.max").read_text() == "25000 100000"
    assert (directory / "memory.max").read_text() == "1048576"
    assert not group.ran_out_of_memory()
    (directory / "memory.events").write_text("low 0\nmax 9\noom 1\noom_kill 1\n")
    assert group.ran_out_of_memory()


def test_v2_offers_only_the_controllers_that_are_passed_on(discover):
    [parent] = discover("0::/a/b\n", V2, {"v2/tasks": "memory pids"}, parent="tasks")
    assert parent.controllers == ["memory"]


def test_v1_inside_a_container_counts_from_the_mounts_root(discover, tmp_path):
    own = "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1\n"
    mounts = [
        ("cpu", "/docker/1", "cgroup", "rw,cpu,cpuacct"),
        ("memory", "/docker/1", "cgroup", "rw,memory"),
    ]
    memory, cpu = discover(own, mounts, {"cpu": "", "memory": ""})
    assert (memory.path, memory.controllers) == (str(tmp_path / "memory"), ["memory"])
    cpu.child("task").create({"cpu": 1})
    assert (tmp_path / "cpu/task/cpu.cfs_quota_us").read_text() == "1000"
    assert (tmp_path / "cpu/task/cpu.cfs_period_us").read_text() == "1000000"


def test_a_missing_parent_offers_nothing(discover):
    assert discover("0::/a/b\n", V2, {}) == []

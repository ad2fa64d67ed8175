"""Reads for people and programs. None of them needs more than a viewer's rights."""

from collections.abc import Sequence
from typing import Any

from scheduler.model import results
from scheduler.store.connection import Connection, encode, fetch, rows, value

ALIVE = "last_seen_at > now() - interval '3 seconds'"  # a replica signs in twice a second
MOST_REASONS = 200
# An index leads to a workload's tasks from its ID, and none from its name.
OF_WORKLOAD = "workload_id = (SELECT id FROM berth.workload WHERE name = %(workload)s)"


def matching(**tests: object) -> str:
    """A condition with a named parameter for each column whose value is given."""
    return (
        " AND ".join(f"{name} = %({name})s" for name, v in tests.items() if v is not None) or "true"
    )


def _columns(kind: Any) -> str:
    return ", ".join(kind.__struct_fields__)


def tasks(
    conn: Connection,
    *,
    ids: Sequence[int] | None = None,
    workload: str | None = None,
    limit: int | None = None,
    offset: int = 0,
    **tests: object,
) -> list[results.Task]:
    where = matching(**tests)
    if ids is not None:
        where += " AND task_id = ANY (%(ids)s::int8[])"
    if workload is not None:
        where += f" AND {OF_WORKLOAD}"
    query = f"""SELECT {_columns(results.Task)} FROM berth.tasks WHERE {where}
                ORDER BY task_id LIMIT %(limit)s OFFSET %(offset)s"""
    return fetch(
        conn, results.Task, query, ids=ids, workload=workload, limit=limit, offset=offset, **tests
    )


def nodes(conn: Connection, **tests: object) -> list[results.Node]:
    query = f"SELECT * FROM berth.nodes WHERE {matching(**tests)} ORDER BY node"
    return fetch(conn, results.Node, query, **tests)


def services(conn: Connection, **tests: object) -> list[results.Service]:
    query = f"SELECT * FROM berth.services WHERE {matching(**tests)} ORDER BY service"
    return fetch(conn, results.Service, query, **tests)


def endpoints(conn: Connection, **tests: object) -> list[results.Endpoint]:
    query = f"SELECT * FROM berth.endpoints WHERE {matching(**tests)} ORDER BY task_id, target"
    return fetch(conn, results.Endpoint, query, **tests)


def volumes(conn: Connection) -> list[results.Volume]:
    return fetch(conn, results.Volume, "SELECT * FROM berth.volumes ORDER BY volume")


def pools(conn: Connection) -> list[results.Pool]:
    query = """
        WITH node AS (SELECT *, berth.node_status(status, silent) AS shown FROM berth.node),
        amount AS (
            SELECT pool, key, sum(value::numeric) AS ceiling,
                   sum(CASE key WHEN 'cpu' THEN cpu_reserved
                                WHEN 'memory' THEN memory_reserved
                                WHEN 'disk' THEN disk_reserved
                                ELSE coalesce((counted_reserved -> key)::bigint, 0) END) AS reserved
            FROM node, jsonb_each(ceiling) WHERE shown = 'ready' GROUP BY pool, key),
        census AS (
            SELECT pool, shown, count(*) AS nodes, sum(tasks) AS tasks
            FROM node GROUP BY pool, shown)
        SELECT name AS pool, strategy, overcommit, hold_after, paused, outage, c.*, a.*
        FROM berth.pool p,
             LATERAL (SELECT coalesce(json_object_agg(shown, nodes), '{}') AS nodes,
                             coalesce(sum(tasks), 0) AS tasks
                      FROM census WHERE pool = p.name) c,
             LATERAL (SELECT coalesce(json_object_agg(key, ceiling), '{}') AS ceiling,
                             coalesce(json_object_agg(key, reserved), '{}') AS reserved
                      FROM amount WHERE pool = p.name) a
        ORDER BY name"""
    return fetch(conn, results.Pool, query)


def queues(conn: Connection) -> dict[str, tuple[int, float]]:
    """For each pool with pending tasks: how many, and the age of the oldest."""
    query = """SELECT pool, count(*), date_part('epoch', now() - min(created_at)) AS age
               FROM berth.task WHERE status = 'pending' GROUP BY pool"""
    return {row["pool"]: (row["count"], row["age"]) for row in rows(conn, query)}


def waiting(
    conn: Connection, where: str = "status = 'pending'", *args: object
) -> list[results.Waiting]:
    """The largest groups of tasks that share a reason."""
    query = f"""
        SELECT pool, reason, tasks, since, first AS first_id,
               (SELECT name FROM berth.task WHERE id = first) AS first
        FROM (
            SELECT t.pool, berth.reason(t.reason, t.status, p.paused, w.reason) AS reason,
                   sum(tasks) AS tasks, min(since) AS since, min(first) AS first
            FROM (SELECT pool, reason, status, parked_as, count(*) AS tasks,
                         min(created_at) AS since, min(id) AS first
                  FROM berth.task t WHERE {where} GROUP BY pool, reason, status, parked_as) t
            LEFT JOIN berth.waiting w ON w.key = t.parked_as
            LEFT JOIN berth.pool p ON p.name = t.pool
            GROUP BY 1, 2 ORDER BY tasks DESC, first LIMIT {MOST_REASONS}) reasons"""
    return fetch(conn, results.Waiting, query, *args)


def replicas(conn: Connection) -> list[results.Replica]:
    return fetch(conn, results.Replica, f"SELECT * FROM berth.replica WHERE {ALIVE} ORDER BY name")


def census(conn: Connection) -> dict[str, int]:
    query = "SELECT status, count(*) FROM berth.task GROUP BY status ORDER BY status"
    return {row["status"]: row["count"] for row in rows(conn, query)}


def neglected(conn: Connection) -> tuple[int, str | None]:
    """How many tasks with something to run nobody has taken up, and the first of them."""
    query = """SELECT count(*), min(t.name || ' on ' || t.node) AS first FROM berth.task t
               JOIN berth.node n ON n.id = t.node_id
               WHERE t.status = 'assigned' AND NOT bare
                 AND (n.drivers IS NULL OR t.updated_at < now() - interval '10 seconds')"""
    (row,) = rows(conn, query)
    return row["count"], row["first"]


def rollouts(conn: Connection) -> list[results.Service]:
    query = "SELECT * FROM berth.services WHERE rollout <> 'complete' ORDER BY service"
    return fetch(conn, results.Service, query)


def progress(conn: Connection, applied: Sequence[results.Change]) -> results.Progress:
    ours = "SELECT id FROM berth.workload WHERE name IN (SELECT json_array_elements_text(%s))"
    scope = f"""workload_id IN ({ours}) AND CASE
        WHEN service THEN ended_at IS NULL AND desired <> 'terminated'
        ELSE NOT EXISTS (
            SELECT FROM berth.task later WHERE later.workload_id = t.workload_id
              AND later.number = t.number AND later.generation > t.generation) END"""
    judged = """(parked_as IS NOT NULL OR reason IS NOT NULL
                 OR pool IN (SELECT name FROM berth.pool WHERE paused))
        AND workload_id NOT IN (
            SELECT workload_id FROM berth.task WHERE status = 'pending'
              AND id IN (SELECT task_id FROM berth.hold WHERE cause = 'preempt'))"""
    names = encode([change.name for change in applied if change.kind in ("service", "task")])
    (counts,) = rows(
        conn,
        f"""SELECT count(node) AS placed, count(*) FILTER (WHERE status = 'rejected') AS rejected,
                   count(*) FILTER (WHERE status = 'pending') AS undecided,
                   count(*) FILTER (WHERE status = 'pending' AND {judged}) AS waiting
            FROM berth.task t WHERE {scope}""",
        names,
    )
    counts["undecided"] -= counts["waiting"]
    result = results.Progress(**counts, updating=0, unplaced=[], failures={})
    if not result.undecided and (result.waiting or result.rejected):
        result.unplaced = waiting(conn, f"{scope} AND status IN ('pending', 'rejected')", names)
    wanted = {change.name: change.revision for change in applied if change.kind == "service"}
    query = f"""SELECT name, revision, rollout, rollout_reason FROM berth.workload
                WHERE service AND rollout <> 'complete' AND id IN ({ours})"""
    for row in rows(conn, query, names):
        if row["rollout"] in ("updating", "rolling-back"):
            result.updating += 1
        elif row["rollout"] == "halted" or row["revision"] != wanted.get(row["name"]):
            result.failures[row["name"]] = f"{row['rollout']}: {row['rollout_reason']}"
    return result


def output(conn: Connection, task_id: int, start: int) -> tuple[list[tuple[int, bytes]], bool]:
    """The chunks from `start` on, and whether the task had ended before they were read."""
    ended = value(conn, "SELECT ended_at IS NOT NULL FROM berth.task WHERE id = %s", task_id)
    query = "SELECT start, data FROM berth.output WHERE task_id = %s AND start >= %s ORDER BY start"
    return [
        (row["start"], row["data"]) for row in rows(conn, query, task_id, start)
    ], ended is not False

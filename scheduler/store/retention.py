"""Pruning, in batches small enough that nobody waits for them."""

from scheduler.store.connection import Connection, Script

BATCH = 2000
FEED_SECONDS = 120  # a replica that is further behind reads its pool anew

# A named one-off workload stays when its tasks go, so that applying it again still does nothing.
# A one-off task stays while a decision on it is due: its retry would go with it.
_TASKS = """
    WITH old AS (
        SELECT id, workload_id FROM berth.task t
        WHERE ended_at < now() - make_interval(secs => %s) AND (service OR NOT EXISTS (
            SELECT FROM berth.attention
            WHERE workload_id = t.workload_id AND (number = t.number OR t.rules ? 'gang') OFFSET 0))
        ORDER BY ended_at LIMIT %s)
    SELECT berth.purge(ARRAY(SELECT id FROM old), ARRAY(
        SELECT id FROM berth.workload
        WHERE id = ANY (ARRAY(SELECT workload_id FROM old)) AND disposable
        ORDER BY id FOR UPDATE))"""
_EVENTS = """
    WITH gone AS (
        DELETE FROM berth.event WHERE at < now() - make_interval(secs => %s)
          AND id <= (SELECT max(id) FROM (SELECT id FROM berth.event ORDER BY id LIMIT %s) first)
        RETURNING 1)
    SELECT count(*) FROM gone"""
_FEED = """
    WITH gone AS (
        DELETE FROM berth.change WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM berth.change WHERE at < now() - make_interval(secs => %s) LIMIT %s))
        RETURNING pool, xid
    ), marked AS (
        -- IDs above our own came with a dump of another cluster.
        UPDATE berth.pool p SET pruned = greatest(g.xid, CASE WHEN pruned < own THEN pruned END)
        FROM (SELECT pool, max(xid) AS xid, own
            FROM gone, CAST(pg_current_xact_id()::text AS bigint) own
              WHERE xid < own GROUP BY pool, own) g
        WHERE p.name = g.pool)
    SELECT count(*) FROM gone"""
# Locked first and judged after, since a replica that parks tasks under a shape locks it too.
_LOCK_SHAPES = """
    SELECT array_agg(key)::text FROM (
        SELECT key FROM berth.waiting WHERE (berth.first_parked(key)).id IS NULL
        LIMIT %s FOR UPDATE SKIP LOCKED) empty"""
_SHAPES = "DELETE FROM berth.waiting WHERE key = ANY (%s) AND (berth.first_parked(key)).id IS NULL"
_REPLICAS = "DELETE FROM berth.replica WHERE last_seen_at < now() - interval '10 minutes'"


def _begin(conn: Connection) -> Script | None:
    """One replica prunes at a time; the others need not."""
    query = "SELECT pg_try_advisory_xact_lock(hashtext('berth prune'))"
    if Script(conn).begin().add(query).run():
        return Script(conn)
    Script(conn).commit()
    return None


def prune_history(conn: Connection, seconds: float) -> dict[str, int]:
    steps = {
        "tasks": (_TASKS, seconds),
        "events": (_EVENTS, seconds),
        "changes": (_FEED, FEED_SECONDS),
    }
    return {
        name: script.add(query, age, BATCH).commit()
        for name, (query, age) in steps.items()
        if (script := _begin(conn))
    }


def prune_leftovers(conn: Connection) -> None:
    if script := _begin(conn):
        keys = script.add(_LOCK_SHAPES, 10 * BATCH).run()
        Script(conn).add(_SHAPES, keys).add(_REPLICAS).commit()

-- What a replica reads in a round: a batch of the queue, and what changed since its last one.

-- Tasks as the planner's `Group`s. Each column is ordered by ID.
CREATE OR REPLACE FUNCTION berth.grouped(tasks berth.task[]) RETURNS json
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(g), '[]') FROM (
            SELECT workload_id AS workload, split_part(min(name), '.', 1) AS name,
                   (SELECT shape FROM berth.revision r
                    WHERE r.workload_id = t.workload_id AND r.number = t.revision) AS shape,
                   array_agg(id) AS ids, array_agg(number) AS numbers, hints, updated_at, parked_as,
                   date_part('epoch', now() - min(coalesce(queued_at, created_at))) AS waited
            FROM (SELECT id, workload_id, revision, number, name, hints, updated_at, parked_as,
                         queued_at, created_at
                  FROM unnest(tasks)
                  ORDER BY workload_id, revision, updated_at, parked_as, hints, id) t
            GROUP BY workload_id, revision, updated_at, parked_as, hints) g);
END $$;

-- The pool as of the caller's snapshot: all of it, or what was not yet visible in `seen`.
-- A cursor by sequence number would skip transactions that commit late; a snapshot cannot.
-- `own` is the caller's last transaction, whose writes it knows, but for the nodes in `dirty`.
CREATE OR REPLACE FUNCTION berth.changes(wanted text, seen pg_snapshot, own bigint, dirty integer[])
RETURNS json LANGUAGE plpgsql STABLE {settings} AS $$
DECLARE
    pool berth.pool;
    horizon bigint := pg_snapshot_xmax(pg_current_snapshot())::text::bigint;
    whole boolean;
    node_ids integer[];
    keys uuid[];
    wake boolean;
    nodes json;
    present integer := 0;
    shapes json;
    holds json;
    any_holds boolean;
    lowest_preemptible integer;
BEGIN
    SELECT * INTO pool FROM berth.pool WHERE name = wanted;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- IDs past the horizon came with a dump of another cluster, and mean nothing here.
    whole := seen IS NULL OR pool.pruned BETWEEN pg_snapshot_xmin(seen)::text::bigint AND horizon;
    IF whole THEN
        node_ids := ARRAY(SELECT id FROM berth.node n WHERE n.pool = wanted);
        keys := ARRAY(SELECT key FROM berth.waiting w WHERE w.pool = wanted);
    ELSE
        WITH unseen AS (
            SELECT * FROM berth.change c
            WHERE c.pool = wanted AND xid >= pg_snapshot_xmax(seen)::text::bigint AND xid < horizon
            UNION ALL
            SELECT c.* FROM pg_snapshot_xip(seen) running, LATERAL (
                SELECT * FROM berth.change c
                WHERE c.pool = wanted AND xid = running::text::bigint OFFSET 0) c)
        SELECT ARRAY(SELECT unnest(u.nodes) FROM unseen u
            WHERE xid <> own UNION SELECT unnest(dirty)),
               ARRAY(SELECT unnest(u.shapes) FROM unseen u WHERE xid <> own),
               EXISTS (SELECT FROM unseen u WHERE u.nodes IS NULL AND u.shapes IS NULL)
        INTO node_ids, keys, wake;
    END IF;

    IF node_ids <> '{}' THEN
        SELECT count(*), json_agg(json_build_array(
            id, version, name, berth.node_status(status, silent), labels, drivers, host_paths,
            ARRAY[port_low, port_high], ceiling,
            CASE WHEN tasks > 0 THEN counted_reserved || jsonb_build_object(
                'cpu', cpu_reserved, 'memory', memory_reserved, 'disk', disk_reserved) END,
            tasks,
            CASE WHEN tasks > 0 THEN
                ARRAY(SELECT workload_id FROM berth.task WHERE node_id = n.id AND number > 0) END,
            (SELECT json_object_agg(c.name, c.task) FROM berth.claim c WHERE c.node_id = n.id)))
        INTO present, nodes FROM berth.node n WHERE id = ANY (node_ids) AND n.pool = wanted;
        IF present < cardinality(node_ids) THEN  -- one has left, and snapshots only grow
            RETURN berth.changes(wanted, NULL, 0, '{}');
        END IF;
    END IF;
    IF keys <> '{}' THEN
        SELECT json_agg(json_build_array(key, shape, (berth.first_parked(key)).id))
        INTO shapes FROM berth.waiting WHERE key = ANY (keys);
    END IF;

    SELECT (SELECT priority FROM berth.task t
            WHERE t.pool = wanted AND preemptible AND node_id IS NOT NULL
            ORDER BY priority LIMIT 1),
           EXISTS (SELECT FROM berth.hold h WHERE h.pool = wanted)
    INTO lowest_preemptible, any_holds;
    IF any_holds THEN  -- one counts only while its task waits and its node could take it
        SELECT json_agg(json_build_array(
                   h.task_id, t.name, t.workload_id,
                   (SELECT shape FROM berth.revision r
                    WHERE r.workload_id = t.workload_id AND r.number = t.revision),
                   h.node_id, h.cause, h.count) ORDER BY h.id)
        INTO holds
        FROM berth.hold h,
             LATERAL (SELECT * FROM berth.task WHERE id = h.task_id OFFSET 0) t,
             LATERAL (SELECT * FROM berth.node WHERE id = h.node_id OFFSET 0) n
        WHERE h.pool = wanted AND t.status = 'pending' AND n.pool = wanted
          AND berth.node_status(n.status, n.silent) = 'ready';
    END IF;

    RETURN json_build_object(
        'cursor', pg_current_snapshot()::text, 'whole', whole, 'wake', wake IS TRUE,
        'nodes', coalesce(nodes, '[]'), 'shapes', coalesce(shapes, '[]'),
        'holds', coalesce(holds, '[]'),
        'pool', json_build_object(
            'name', pool.name, 'strategy', pool.strategy, 'hold_after', pool.hold_after,
            'paused', pool.paused, 'lowest_preemptible', lowest_preemptible));
END $$;

CREATE OR REPLACE FUNCTION berth.first_parked(key uuid) RETURNS berth.task
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    RETURN (SELECT t FROM berth.task t WHERE parked_as BETWEEN key AND key AND NOT follower
            ORDER BY parked_as, id LIMIT 1);
END $$;

-- The transaction that has the pool's turn, if any.
CREATE OR REPLACE FUNCTION berth.turn_holder(wanted text) RETURNS text LANGUAGE sql AS $$
    SELECT pid || ' ' || virtualtransaction FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 2
      AND classid = hashtext('berth')::oid AND objid = hashtext(wanted)::oid
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

-- Take the pool's turn and lock the next tasks that no replica has found not to fit. If another
-- replica has the turn, name its transaction instead, unless that is the one to `pass` ('*': any).
-- The batch and the changes share one snapshot, so no task is judged without the nodes that were
-- submitted with it. That snapshot is older than this transaction's ID, so it never hides it.
CREATE OR REPLACE FUNCTION berth.open_round(wanted text, size integer, pass text, skipped bigint[],
    seen pg_snapshot, own bigint, dirty integer[]) RETURNS json LANGUAGE plpgsql {settings} AS $$
DECLARE
    turn boolean := pg_try_advisory_xact_lock(hashtext('berth'), hashtext(wanted));
    holder text;
    round json;
BEGIN
    IF NOT turn AND pass <> '*' THEN
        holder := berth.turn_holder(wanted);
        IF holder IS DISTINCT FROM pass THEN
            RETURN json_build_object('turn', false, 'holder', coalesce(holder, ''));
        END IF;
    END IF;
    SELECT json_build_object(
        'turn', turn,
        'groups', berth.grouped(ARRAY(
            SELECT t FROM berth.task t
            WHERE pool = wanted AND status = 'pending' AND parked_as IS NULL AND NOT follower
              AND workload_id <> ALL (skipped)
              AND NOT (SELECT paused FROM berth.pool WHERE name = wanted)
            ORDER BY priority DESC, id LIMIT size FOR UPDATE SKIP LOCKED)),
        'changes', berth.changes(wanted, seen, own, dirty))
    INTO round;
    RETURN round;
END $$;

-- Lock the first `counts[i]` tasks parked under `keys[i]`, or the first `size` of them all.
-- Also returns each shape's first task, locked by another or not.
CREATE OR REPLACE FUNCTION berth.read_parked(keys uuid[], heads bigint[], counts integer[],
    size integer, skipped bigint[]) RETURNS json LANGUAGE plpgsql {settings} AS $$
DECLARE
    result json;
BEGIN
    SELECT json_build_object(
        'groups', berth.grouped(ARRAY(
            SELECT locked.t FROM unnest(keys, heads, counts) AS s (key, head, most), LATERAL (
                SELECT t FROM berth.task t
                WHERE parked_as BETWEEN key AND key AND NOT follower AND id >= head
                  AND workload_id <> ALL (skipped)
                ORDER BY parked_as, id LIMIT most FOR UPDATE SKIP LOCKED) locked
            ORDER BY (locked.t).priority DESC, (locked.t).id LIMIT size)),
        'heads', (SELECT json_agg(json_build_array(key, first.id,
                      date_part('epoch', now() - coalesce(first.queued_at, first.created_at))))
                  FROM unnest(keys) key, berth.first_parked(key) first))
    INTO result;
    RETURN result;
END $$;

-- Take tasks out of the queue: {key, shape, reason, ids}. Without IDs, only renew the reason.
CREATE OR REPLACE FUNCTION berth.park(wanted text, items jsonb) RETURNS void
LANGUAGE plpgsql {settings} AS $$
BEGIN
    -- The upsert locks the shape even if it changes nothing, which keeps it from being pruned.
    INSERT INTO berth.waiting AS w (key, pool, shape, reason)
    SELECT key, wanted, shape, reason
    FROM jsonb_to_recordset(items) AS i (key uuid, shape json, reason text) ORDER BY key
    ON CONFLICT (key) DO UPDATE SET reason = excluded.reason WHERE w.reason <> excluded.reason;

    WITH parked AS (
        UPDATE berth.task t SET parked_as = i.key, reason = NULL,
            updated_at = greatest(statement_timestamp(), t.updated_at + interval '1 microsecond')
        FROM jsonb_to_recordset(items) AS i (key uuid, ids bigint[])
        WHERE t.id = ANY (i.ids) AND t.status = 'pending'
        RETURNING i.key)
    INSERT INTO berth.change (pool, shapes)
    SELECT wanted, array_agg(DISTINCT key) FROM parked HAVING count(*) > 0;
END $$;

-- Keep room for tasks, each {task_id, node_id, count, cause}, and evict {id, by_id, by} for them.
CREATE OR REPLACE FUNCTION berth.hold(wanted text, holds jsonb, victims jsonb, actor text)
RETURNS void LANGUAGE plpgsql {settings} AS $$
DECLARE
    evicted bigint[] := berth.desire(
        (SELECT jsonb_agg(jsonb_build_object('id', id, 'reason', 'evicted by ' || by))
         FROM jsonb_to_recordset(victims) AS v (id bigint, by text)), 'terminated', true, actor);
BEGIN
    INSERT INTO berth.event (type, actor, task_id, task, node, detail)
    SELECT e.type, actor, e.task_id, e.task, t.node, e.detail
    FROM jsonb_to_recordset(victims) AS v (id bigint, by_id bigint, by text),
         LATERAL (SELECT * FROM berth.task WHERE id = v.id OFFSET 0) t,
         LATERAL (VALUES
             ('task.evicted', t.id, t.name, jsonb_build_object('by', by, 'by_id', by_id)),
             ('task.preempting', by_id, by, jsonb_build_object('victim', t.name, 'victim_id', t.id))
         ) e (type, task_id, task, detail)
    WHERE v.id = ANY (evicted);

    DELETE FROM berth.hold
    WHERE task_id = ANY (ARRAY(
        SELECT (h ->> 'task_id')::bigint FROM jsonb_array_elements(holds) h));
    WITH new AS (
        INSERT INTO berth.hold (pool, task_id, node_id, count, cause, expires_at)
        SELECT wanted, task_id, node_id, count, cause, now() + make_interval(secs => lasts)
        FROM jsonb_to_recordset(holds)
            AS h (task_id bigint, node_id integer, count integer, cause text, lasts float)
        RETURNING *
    ), events AS (
        INSERT INTO berth.event (type, actor, task_id, task, node, detail)
        SELECT 'hold.created', actor, task_id, (SELECT name FROM berth.task WHERE id = task_id),
               (SELECT name FROM berth.node WHERE id = node_id), jsonb_build_object('cause', cause)
        FROM new
    )
    -- A plan that was made without these holds must not be committed.
    UPDATE berth.node SET version = version + 1 WHERE id = ANY (ARRAY(SELECT node_id FROM new));
    PERFORM berth.attend(ARRAY(
        SELECT (SELECT workload_id FROM berth.task WHERE id = h.task_id)
        FROM jsonb_to_recordset(holds) AS h (task_id bigint, cause text) WHERE cause = 'replace'));
END $$;

-- Rejections and evictions cannot be undone, so they are made only if the assignments that the
-- plan counted on were all won. Passes on the result of `berth.assign`.
CREATE OR REPLACE FUNCTION berth.conclude(assigned json, wanted text, rejections jsonb, holds jsonb,
    victims jsonb, actor text) RETURNS json LANGUAGE plpgsql {settings} AS $$
BEGIN
    IF json_array_length(assigned -> 'lost') = 0 THEN
        PERFORM berth.move(rejections, 'scheduler', actor);
        -- Nor is room made on a node that a rival has redefined, held or added to since the plan.
        -- Its tasks are then parked without a hold, and the next review plans them again.
        IF holds <> '[]' AND NOT EXISTS (
            SELECT FROM (SELECT * FROM jsonb_to_recordset(holds)
                             AS h (node_id integer, version integer, tasks integer)
                         ORDER BY node_id) h
            LEFT JOIN LATERAL (SELECT version, tasks FROM berth.node WHERE id = h.node_id
                               FOR NO KEY UPDATE) n ON true
            WHERE n.version IS DISTINCT FROM h.version OR n.tasks > h.tasks)
        THEN
            PERFORM berth.hold(wanted, holds, victims, actor);
        END IF;
    END IF;
    RETURN assigned;
END $$;

CREATE OR REPLACE FUNCTION berth.survey() RETURNS TABLE (name text, busy boolean, latest bigint)
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    RETURN QUERY
    SELECT p.name,
           NOT p.paused AND (
               EXISTS (SELECT FROM berth.waiting WHERE pool = p.name OFFSET 0)
               OR EXISTS (SELECT FROM berth.task WHERE pool = p.name AND status = 'pending'
                            AND parked_as IS NULL AND NOT follower OFFSET 0)),
           coalesce((SELECT xid FROM berth.change WHERE pool = p.name ORDER BY xid DESC LIMIT 1), 0)
    FROM berth.pool p;
END $$;

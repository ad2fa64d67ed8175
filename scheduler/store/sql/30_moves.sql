-- Every change of a task's status but its assignment, and so the one place that releases.

-- The status in which a task that no worker has taken up is as desired.
CREATE OR REPLACE FUNCTION berth.at_once(desired text, node text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN desired <> 'running' THEN desired
                WHEN node IS NULL THEN 'pending' ELSE 'assigned' END
$$;

-- Make each move {id, old, new, ...} whose task is still in `old` and that the lifecycle table
-- allows to `owner`. Returns the tasks that moved.
CREATE OR REPLACE FUNCTION berth.move(moves jsonb, owner text, actor text) RETURNS bigint[]
LANGUAGE plpgsql {settings} AS $$
DECLARE
    moved bigint[];
    freed berth.task[];
    deferred jsonb;
    told integer;
BEGIN
    WITH wanted AS (
        SELECT m.*, berth.is_ended(m.new) AS ends, locked.was
        FROM (SELECT * FROM jsonb_to_recordset(moves) AS m (id bigint, old text, new text,
                  ready boolean, exit_code integer, reason text, requeue boolean) ORDER BY id) m,
             LATERAL (SELECT t AS was FROM berth.task t WHERE t.id = m.id FOR UPDATE) locked
        WHERE (was).status = m.old AND (berth.may_move(owner, m.old, m.new)
            OR owner = 'worker' AND m.old = 'running' AND m.new = 'running'
                AND m.ready <> (was).ready)
    ), done AS (
        UPDATE berth.task t SET
            status = m.new,
            updated_at = statement_timestamp(),  -- spares it the trigger, unless that is too early
            ready = CASE m.new
                WHEN 'running' THEN coalesce(m.ready, false)
                WHEN 'assigned' THEN
                    t.bare AND (SELECT drivers IS NULL FROM berth.node WHERE id = t.node_id)
                ELSE false END,
            taken_up = t.taken_up OR m.new = 'creating',
            requeue = t.requeue OR coalesce(m.requeue, false) AND t.desired = 'running',
            node_id = CASE WHEN NOT m.ends THEN t.node_id END,
            started_at =
                CASE WHEN m.old = 'starting' AND m.new = 'running' THEN now() ELSE t.started_at END,
            ended_at = CASE WHEN m.ends THEN now() END,
            lost_from = CASE m.new WHEN 'lost' THEN m.old END,
            parked_as = NULL,
            exit_code = CASE WHEN m.new <> 'starting' THEN coalesce(m.exit_code, t.exit_code) END,
            -- Why it was asked to end says more than how it then did.
            reason = CASE WHEN t.desired = 'terminated'
                          THEN coalesce(t.reason, left(m.reason, 2000))
                          ELSE left(m.reason, 2000) END
        FROM wanted m WHERE t.id BETWEEN m.id AND m.id
        RETURNING t.*, m.old, m.ends, m.was
    ), events AS (
        INSERT INTO berth.event (type, actor, task_id, task, node, detail)
        SELECT 'task.' || CASE
                   WHEN status = old THEN CASE WHEN ready THEN 'ready' ELSE 'unready' END
                   -- A task has one `task.assigned`, however often it returns to that status.
                   WHEN status = 'assigned' THEN 'resumed'
                   ELSE status END,
               actor, id, name, node,
               jsonb_strip_nulls(
                   jsonb_build_object('from', old, 'reason', reason, 'exit_code', exit_code))
        FROM done ORDER BY id
    ), attention AS (
        INSERT INTO berth.attention (workload_id, number)
        SELECT DISTINCT workload_id, CASE WHEN NOT service OR status = 'lost' THEN number END
        FROM done
        WHERE CASE WHEN service THEN
                ends OR status = 'stopped' OR 'lost' IN (old, status)
                OR ready <> (was).ready AND (generation > 0 OR
                    (SELECT rollout <> 'complete' FROM berth.workload WHERE id = workload_id))
            ELSE ends AND (requeue OR rules ? 'gang' OR rules ? 'retries' AND status = 'failed') END
        RETURNING true
    )
    SELECT coalesce(array_agg(id), '{}'),
           array_agg(was) FILTER (WHERE ends AND (was).node_id IS NOT NULL),
           jsonb_agg(jsonb_build_object('id', id, 'old', status,
                   'new', berth.at_once(desired, node)))
               FILTER (WHERE old = 'lost' AND NOT ends AND NOT taken_up),
           count(CASE WHEN ends OR 'pending' IN (old, status) THEN pg_notify('berth', pool) END)
               + (SELECT count(pg_notify('berth_attention', ''))
                  FROM (SELECT FROM attention LIMIT 1) any_row)
    INTO moved, freed, deferred, told FROM done;

    IF freed IS NOT NULL THEN
        PERFORM berth.release(freed);
    END IF;
    -- What was asked of a lost task that no worker had taken up is done when it is back.
    IF deferred IS NOT NULL THEN
        PERFORM berth.move(deferred, 'user', actor);
    END IF;
    RETURN moved;
END $$;

CREATE OR REPLACE FUNCTION berth.release(freed berth.task[]) RETURNS void
LANGUAGE plpgsql {settings} AS $$
BEGIN
    -- The node's pool may no longer be the task's.
    PERFORM pg_notify('berth', pool) FROM (
        SELECT pool FROM berth.node WHERE id = ANY (ARRAY(SELECT node_id FROM unnest(freed)))
        ORDER BY id FOR NO KEY UPDATE) locked;
    UPDATE berth.node n SET
        cpu_reserved = n.cpu_reserved - f.cpu,
        memory_reserved = n.memory_reserved - f.memory,
        disk_reserved = n.disk_reserved - f.disk,
        counted_reserved = coalesce(
            berth.add_counts(n.counted_reserved, f.counted, -1), n.counted_reserved),
        tasks = n.tasks - f.tasks
    FROM (SELECT node_id, sum(cpu) AS cpu, sum(memory) AS memory, sum(disk) AS disk,
                 count(*) AS tasks,
                 array_agg(counted) FILTER (WHERE counted IS NOT NULL) AS counted
          FROM unnest(freed) GROUP BY node_id) f
    WHERE n.id BETWEEN f.node_id AND f.node_id;
    DELETE FROM berth.claim c USING unnest(freed) t
    WHERE c.node_id BETWEEN t.node_id AND t.node_id AND c.name = ANY (t.claims);
    UPDATE berth.volume v SET writers = v.writers - w.tasks
    FROM (SELECT volume, count(*) AS tasks
          FROM unnest(freed), jsonb_array_elements_text(rules -> 'writes') volume GROUP BY volume) w
    WHERE v.name BETWEEN w.volume AND w.volume;
END $$;

-- Set what is desired of each {id, reason}. Where no worker has taken a task up, that is also
-- done at once. Returns the tasks that changed.
CREATE OR REPLACE FUNCTION berth.desire(items jsonb, wish text, again boolean, actor text)
RETURNS bigint[] LANGUAGE plpgsql SECURITY DEFINER {settings} AS $$
DECLARE
    changed bigint[];
    moves jsonb;
    tended bigint[];
    slots integer[];
    told integer;
BEGIN
    WITH wanted AS (
        SELECT i.*
        FROM (SELECT * FROM jsonb_to_recordset(items) AS i (id bigint, reason text) ORDER BY id) i,
             LATERAL (SELECT * FROM berth.task WHERE id = i.id FOR UPDATE) t
        WHERE CASE
            WHEN wish NOT IN ('running', 'stopped', 'terminated') THEN false  -- a submitter's
            WHEN t.desired <> 'terminated' AND t.ended_at IS NULL THEN t.desired <> wish
            -- Terminating a task that was evicted or has failed calls off its next run.
            ELSE wish = 'terminated' AND NOT again
                AND (t.requeue OR t.status = 'failed' AND t.desired <> wish) END
    ), done AS (
        UPDATE berth.task t SET desired = wish, requeue = again AND t.desired = 'running',
            reason =
                CASE WHEN t.ended_at IS NULL AND wish = 'terminated' THEN w.reason ELSE t.reason END
        FROM wanted w WHERE t.id BETWEEN w.id AND w.id
        RETURNING t.*, berth.at_once(wish, t.node) AS next
    ), events AS (
        INSERT INTO berth.event (type, actor, task_id, task, node, detail)
        SELECT 'task.desired', actor, id, name, node,
               jsonb_strip_nulls(jsonb_build_object('desired', wish, 'reason', reason))
        FROM done WHERE taken_up OR status = 'lost' ORDER BY id
    )
    SELECT coalesce(array_agg(id), '{}'),
           jsonb_agg(jsonb_build_object('id', id, 'old', status, 'new', next))
               FILTER (WHERE NOT taken_up),
           array_agg(workload_id) FILTER (WHERE service OR rules ? 'gang'),
           array_agg(CASE status WHEN 'lost' THEN number END)
               FILTER (WHERE service OR rules ? 'gang'),
           count(CASE WHEN node_id IS NOT NULL THEN pg_notify('berth_node_' || node_id, '') END)
    INTO changed, moves, tended, slots, told FROM done;

    PERFORM berth.move(moves, 'user', actor), berth.attend(tended, slots);
    RETURN changed;
END $$;

-- Ask every task on these nodes to end. One that was evicted is still queued again.
CREATE OR REPLACE FUNCTION berth.vacate(nodes integer[], why text, actor text) RETURNS void
LANGUAGE plpgsql {settings} AS $$
BEGIN
    PERFORM berth.desire(
        jsonb_agg(jsonb_build_object('id', id, 'reason', why)), 'terminated', false, actor)
    FROM berth.task WHERE node_id = ANY (nodes) AND desired <> 'terminated';
END $$;

-- What reconciliation reads, and deletion.

-- Lock workloads that are due a look, and clear what asked for it: {workload: [slot or null]}.
-- Whatever commits after this statement asks again, so no change goes unseen.
CREATE OR REPLACE FUNCTION berth.take_due(most integer, skipped bigint[]) RETURNS json
LANGUAGE plpgsql {settings} AS $$
DECLARE
    due bigint[] := ARRAY(
        SELECT workload_id FROM (
            SELECT workload_id, due_at FROM berth.attention
            WHERE due_at <= now() AND workload_id <> ALL (skipped)
            ORDER BY due_at LIMIT 20 * most) first
        GROUP BY workload_id ORDER BY min(due_at), workload_id);
    taken bigint[] := ARRAY(  -- those that have waited longest
        SELECT wanted FROM unnest(due) wanted, LATERAL (
            SELECT FROM berth.workload WHERE id = wanted FOR NO KEY UPDATE SKIP LOCKED) locked
        LIMIT most);
    result json;
BEGIN
    DELETE FROM berth.attention WHERE workload_id = ANY (ARRAY(
        SELECT wanted FROM unnest(due) wanted
        WHERE (SELECT id FROM berth.workload WHERE id = wanted) IS NULL));
    WITH cleared AS (
        -- A look at the whole workload sets its own alarms again.
        DELETE FROM berth.attention WHERE workload_id = ANY (taken)
            AND (due_at <= now() OR number IS NULL)
        RETURNING workload_id, number)
    SELECT coalesce(json_object_agg(workload_id, numbers), '{}') INTO result
    FROM (SELECT workload_id, array_agg(DISTINCT number) AS numbers FROM cleared
        GROUP BY workload_id) c;
    RETURN result;
END $$;

-- The revision that a workload's new tasks get; see `Service.target`.
CREATE OR REPLACE FUNCTION berth.target(rollout text, revision integer, previous integer)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN rollout = 'halted' THEN coalesce(previous, revision) ELSE revision END
$$;

-- The `Member`s of each {id, numbers}; a gang's are always all of them. A service's include
-- its other slots' failures, which tell the nodes to avoid.
CREATE OR REPLACE FUNCTION berth.members(wanted jsonb, recent float) RETURNS json
LANGUAGE plpgsql STABLE {settings} AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(w.id, (
            SELECT coalesce(json_agg(m), '[]') FROM (
                SELECT t.id, number, generation, revision, t.status, desired, ready, node, attempt,
                       requeue, move_to, coalesce(hints, '{}') AS hints,
                       CASE WHEN parked_as IS NULL THEN reason ELSE
                           (SELECT reason FROM berth.waiting WHERE key = parked_as) END AS reason,
                       parked_as IS NOT NULL AS refused,
                       coalesce(rules ?| '{pinned,volumes}', false) AS rooted,
                       coalesce(host.draining, false) AS draining,
                       coalesce(host.silent, false) AS silent,
                       -- Room on a node that takes no tasks is not worth stopping anything for.
                       t.status = 'pending' AND hints IS NOT NULL AND EXISTS (
                           SELECT FROM berth.hold h WHERE task_id = t.id AND cause = 'replace'
                             AND (SELECT berth.node_status(status, silent) = 'ready'
                                  FROM berth.node WHERE id = h.node_id) OFFSET 0) AS room_held,
                       date_part('epoch', now() - created_at) AS age,
                       date_part('epoch', now() - updated_at) AS unchanged_for,
                       coalesce(date_part('epoch', ended_at - started_at), 0) AS ran_for,
                       coalesce(date_part('epoch', now() - ended_at), 0) AS ended_ago
                FROM (SELECT * FROM berth.task WHERE workload_id = w.id AND (whole OR scope.service)
                        AND (whole OR number = ANY (w.numbers) OR status = 'failed')
                      UNION ALL
                      SELECT * FROM berth.task WHERE workload_id = w.id
                             AND number = ANY (w.numbers) AND NOT (whole OR scope.service)) t
                LEFT JOIN LATERAL (SELECT status = 'draining' AS draining, silent FROM berth.node
                                   WHERE id = t.node_id OFFSET 0) host ON true
                WHERE ended_at IS NULL
                   OR t.status = 'failed' AND ended_at > now() - make_interval(secs => recent)
                   OR NOT EXISTS (
                       SELECT FROM berth.task later WHERE later.workload_id = w.id
                         AND later.number = t.number AND later.generation > t.generation OFFSET 0)
                ) m)), '{}')
        FROM jsonb_to_recordset(wanted) AS w (id bigint, numbers integer[]), LATERAL (
            SELECT w.numbers IS NULL OR coalesce((
                SELECT rules ? 'gang' FROM berth.revision WHERE workload_id = w.id AND number = 1),
                    false) AS whole,
                (SELECT service FROM berth.workload WHERE id = w.id)
            OFFSET 0) scope);
END $$;

-- Delete those of `tasks` that have ended, and those of `workloads` that this leaves empty.
CREATE OR REPLACE FUNCTION berth.purge(tasks bigint[], workloads bigint[]) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER {settings} AS $$
DECLARE
    gone bigint[];
    owners bigint[];
    empty bigint[];
BEGIN
    PERFORM FROM berth.workload WHERE id = ANY (workloads) ORDER BY id FOR UPDATE;
    WITH deleted AS (
        DELETE FROM berth.task WHERE id = ANY (tasks) AND berth.is_ended(status)
        RETURNING id, workload_id)
    SELECT array_agg(id), array_agg(DISTINCT workload_id) INTO gone, owners FROM deleted;
    DELETE FROM berth.output WHERE task_id = ANY (gone);

    empty := ARRAY(SELECT id FROM unnest(workloads) w (id)
                   WHERE NOT EXISTS (SELECT FROM berth.task WHERE workload_id = w.id OFFSET 0));
    DELETE FROM berth.revision WHERE workload_id = ANY (empty);
    DELETE FROM berth.workload WHERE id = ANY (empty);
    -- The newest revision stays, so that its number is not used again.
    DELETE FROM berth.revision r WHERE workload_id = ANY (owners)
      AND number < (SELECT max(number) FROM berth.revision WHERE workload_id = r.workload_id)
      AND NOT (SELECT r.number IN (revision, coalesce(previous, 0)) FROM berth.workload
          WHERE id = r.workload_id)
      AND NOT EXISTS (SELECT FROM berth.task
          WHERE workload_id = r.workload_id AND revision = r.number OFFSET 0);
    RETURN coalesce(cardinality(gone), 0);
END $$;

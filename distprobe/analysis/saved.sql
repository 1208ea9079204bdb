-- What the ranks held at each save, and at earlier steps: the whole-tensor fingerprints that a
-- checkpoint may match. A tensor that was saved in a narrower dtype has a row for each of the two.
-- Reads the view `shards`.
WITH saves AS (
    SELECT DISTINCT slot AS checkpoint, attempt, step, name, first_rank, rank, time, dtype,
        global_shape, layout, fingerprint, l2, saved_from, saved_copy, saved_files, weights_step,
        earlier_steps, earlier_fingerprints,
        CASE WHEN layout = 'local' THEN 0 ELSE shard END AS shard,
        CASE WHEN layout = 'local' THEN 1 ELSE n_shards END AS n_shards
    FROM shards WHERE kind = 'saved_param'
    QUALIFY call = max(call) OVER (PARTITION BY slot, attempt, step, name, first_rank, rank, dtype)
), described AS (
    -- A save that one rank reported is a reported save, and has a null `saved_copy`.
    SELECT checkpoint, attempt, step, name, first_rank, dtype, min(time) AS time,
        arg_min(global_shape, (shard, rank)) AS global_shape,
        arg_min(layout, (shard, rank)) AS layout, min(saved_from) AS saved_from,
        CASE WHEN count(saved_copy) = count(*) THEN bool_and(saved_copy) END AS saved_copy,
        flatten(list(saved_files) FILTER (saved_files IS NOT NULL)) AS saved_files,
        max(weights_step) AS weights_step
    FROM saves GROUP BY checkpoint, attempt, step, name, first_rank, dtype
), moments AS (
    -- `earlier` is null for the moment of the save.
    SELECT checkpoint, attempt, step, name, first_rank, dtype, rank, shard, n_shards, layout, l2,
        unnest(list_prepend(NULL, coalesce(earlier_steps, []))) AS earlier,
        unnest(list_prepend(fingerprint, coalesce(earlier_fingerprints, []))) AS fingerprint,
        unnest(range(1 + coalesce(len(earlier_steps), 0))) AS turn
    FROM saves
), pieces AS (
    SELECT checkpoint, attempt, step, name, first_rank, dtype, earlier, shard,
        max(n_shards) AS n_shards,
        min(n_shards) = max(n_shards) AND bool_and(layout != 'partial') AS summable,
        arg_min(l2, rank) AS l2,
        list(('0x' || fingerprint)::UBIGINT ORDER BY rank, turn)
            FILTER (fingerprint IS NOT NULL) AS replicas
    FROM moments GROUP BY checkpoint, attempt, step, name, first_rank, dtype, earlier, shard
), tensors AS (
    SELECT checkpoint, attempt, step, name, first_rank, dtype, earlier, list(replicas) AS pieces,
        max(len(replicas)) AS n_replicas,
        CASE WHEN count(l2) = count(*) THEN sqrt(sum(l2 * l2)) END AS l2
    FROM pieces GROUP BY checkpoint, attempt, step, name, first_rank, dtype, earlier
    HAVING bool_and(summable) AND count(*) = min(n_shards) AND count(*) = max(n_shards)
        AND count(replicas[1]) = count(*)
), replicas AS (
    -- The nth holders of all pieces make the nth replica of the whole.
    SELECT checkpoint, attempt, step, name, first_rank, dtype, earlier, any_value(l2) AS l2,
        list_sort(list(DISTINCT printf('%016x', (
            list_sum([coalesce(piece[n + 1], piece[1]) FOR piece IN pieces]) % 18446744073709551616
        )::UBIGINT))) AS fingerprints
    FROM (SELECT *, unnest(range(n_replicas)) AS n FROM tensors)
    GROUP BY checkpoint, attempt, step, name, first_rank, dtype, earlier
), held AS (
    SELECT checkpoint, attempt, step, name, first_rank, dtype,
        any_value(l2) FILTER (earlier IS NULL) AS l2,
        any_value(fingerprints) FILTER (earlier IS NULL) AS fingerprints,
        list({'step': earlier, 'fingerprints': fingerprints} ORDER BY earlier)
            FILTER (earlier IS NOT NULL) AS earlier
    FROM replicas GROUP BY checkpoint, attempt, step, name, first_rank, dtype
)
SELECT described.*, l2, coalesce(fingerprints, []) AS fingerprints, earlier
FROM described LEFT JOIN held USING (checkpoint, attempt, step, name, first_rank, dtype)
ORDER BY attempt, step, checkpoint, first_rank, name, dtype;

-- What the ranks held at each save: the whole-tensor fingerprints that a checkpoint may match.
-- Reads the view `shards`.
WITH saves AS (
    SELECT slot AS checkpoint, attempt, step, name, first_rank, rank, time, dtype, global_shape,
        layout, numel, ('0x' || fingerprint)::UBIGINT AS fingerprint,
        CASE WHEN layout = 'local' THEN 0 ELSE shard END AS shard,
        CASE WHEN layout = 'local' THEN 1 ELSE n_shards END AS n_shards
    FROM shards WHERE kind = 'saved_param'
    QUALIFY call = max(call) OVER (PARTITION BY slot, attempt, step, name, first_rank)
), pieces AS (
    SELECT checkpoint, attempt, step, name, first_rank, shard, max(time) AS time,
        arg_min(dtype, rank) AS dtype, arg_min(global_shape, rank) AS global_shape,
        arg_min(layout, rank) AS layout, max(n_shards) AS n_shards,
        min(n_shards) = max(n_shards) AND bool_and(layout != 'partial') AS summable,
        list(fingerprint ORDER BY rank) AS replicas
    FROM (SELECT DISTINCT * FROM saves)
    GROUP BY checkpoint, attempt, step, name, first_rank, shard
), tensors AS (
    SELECT checkpoint, attempt, step, max(time) AS time, name, first_rank,
        arg_min(dtype, shard) AS dtype, arg_min(global_shape, shard) AS global_shape,
        arg_min(layout, shard) AS layout, list(replicas) AS pieces, max(len(replicas)) AS n_replicas,
        bool_and(summable) AND count(*) = min(n_shards) AND count(*) = max(n_shards)
            AND count(replicas[1]) = count(*) AS whole
    FROM pieces GROUP BY checkpoint, attempt, step, name, first_rank
), replicas AS (
    -- The nth holders of all pieces make the nth replica of the whole.
    SELECT checkpoint, attempt, step, name, first_rank, printf('%016x', (
        list_sum([coalesce(piece[n + 1], piece[1]) FOR piece IN pieces]) % 18446744073709551616
    )::UBIGINT) AS fingerprint
    FROM (SELECT *, unnest(range(n_replicas)) AS n FROM tensors WHERE whole)
)
SELECT checkpoint, attempt, step, time, name, first_rank, dtype, global_shape, layout,
    coalesce(fingerprints, []) AS fingerprints
FROM tensors LEFT JOIN (
    SELECT * EXCLUDE (fingerprint), list_sort(list(DISTINCT fingerprint)) AS fingerprints
    FROM replicas GROUP BY ALL
) USING (checkpoint, attempt, step, name, first_rank)
ORDER BY attempt, step, checkpoint, first_rank, name;

-- How far apart the copies of one tensor are, and whether tensor-parallel ranks differ in it.
WITH copies AS (
    SELECT rank, shard, dp_rank, fingerprint, l2, max(l2) OVER (PARTITION BY shard, call) AS size,
        sketch::DOUBLE[] AS sketch,
        fingerprint IN (
            SELECT fingerprint FROM shards
            WHERE attempt = $attempt AND step = $step - 1 AND kind = $kind AND name = $name
                AND first_rank = $first_rank
        ) AS is_old,
        first(sketch::DOUBLE[]) OVER (PARTITION BY shard, call ORDER BY rank) AS other
    FROM shards
    WHERE attempt = $attempt AND step = $step AND kind = $kind AND name = $name AND slot = $slot
        AND first_rank = $first_rank
)
SELECT max(list_distance(sketch, other) / size) FILTER (size > 0 AND isfinite(size)) AS distance,
    list(DISTINCT rank) FILTER (l2 = 0 AND size > 0) AS zero_ranks,
    list(DISTINCT rank) FILTER (is_old) AS old_ranks, bool_and(is_old) AS all_old,
    count(DISTINCT (shard, dp_rank, fingerprint)) > count(DISTINCT (shard, dp_rank))
        AND count(dp_rank) > 0 AS across_tp
FROM copies;

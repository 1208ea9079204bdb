-- How far apart the copies of one tensor are, and whether tensor-parallel ranks differ in it.
WITH copies AS (
    SELECT shard, dp_rank, fingerprint, l2, sketch::DOUBLE[] AS sketch,
        first(sketch::DOUBLE[]) OVER (PARTITION BY shard, call ORDER BY rank) AS other
    FROM shards
    WHERE attempt = $attempt AND step = $step AND kind = $kind AND name = $name AND slot = $slot
        AND first_rank = $first_rank
)
SELECT max(list_distance(sketch, other) / l2) FILTER (l2 > 0 AND isfinite(l2)) AS distance,
    count(DISTINCT (shard, dp_rank, fingerprint)) > count(DISTINCT (shard, dp_rank))
        AND count(dp_rank) > 0 AS across_tp
FROM copies;

-- Each rank's gradients in the steps $first to $last: its own row where it holds the whole tensor,
-- and the summary's where it holds a piece.
WITH chosen AS (SELECT unnest($attempts) AS attempt, unnest($steps) AS step),
merged AS (
    FROM summary SEMI JOIN chosen USING (attempt, step)
    WHERE kind = 'grad' AND step BETWEEN $first AND $last
), own AS (
    SELECT *, layout = 'local' OR layout = 'global' AND n_shards = 1 AS whole
    FROM shards SEMI JOIN chosen USING (attempt, step)
    WHERE kind = 'grad' AND step BETWEEN $first AND $last AND call = 0
), held AS (
    SELECT step, rank, first_rank, name, seq, whole, true AS known, md5, global_shape,
        compute_dtype, numel, n_nan, n_inf, n_zero, n_neg, min, max, l2, bound_counts
    FROM own WHERE whole
    UNION ALL
    SELECT step, coalesce(o.rank, first_rank), first_rank, name, m.seq, false,
        m.complete AND m.layout != 'partial', NULL, m.global_shape, m.compute_dtype,
        m.numel, m.n_nan, m.n_inf, m.n_zero, m.n_neg, m.min, m.max, m.l2, m.bound_counts
    FROM merged m LEFT JOIN own o USING (step, name, first_rank)
    -- With the shards gone, the summary stands for the stage's first rank.
    WHERE NOT o.whole OR o.rank IS NULL AND (m.layout != 'local' OR m.n_ranks = 1)
)
FROM held WHERE numel IS NOT NULL ORDER BY step, rank, seq DESC

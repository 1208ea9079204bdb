-- Trainable parameters whose gradient is absent or all zero, from some step to the last.
WITH grads AS (
    SELECT attempt, step, kind, name, first_rank, seq, compute_dtype, len(global_shape) AS ndim,
        min(nullif(abs_max, 0)) OVER (PARTITION BY step) < 1e-30 AS faded,
        numel IS NULL AS absent, absent OR coalesce(n_zero = numel, false) AS dead
    FROM tensor_rows
    -- Some ranks' piece of an embedding may well be all zero.
    WHERE kind = $kind AND sound AND (numel IS NULL OR numel > 0 AND (complete OR n_zero < numel))
    -- A reference or teacher model is in no optimizer, and is not meant to get a gradient.
    QUALIFY NOT (absent AND lr IS NULL AND eps IS NULL
        AND bool_or(lr IS NOT NULL) OVER (PARTITION BY attempt, step, first_rank))
), lives AS (
    SELECT name, first_rank, max(step) FILTER (NOT dead) AS last_alive,
        count(*) FILTER (NOT dead) AS n_alive
    FROM grads GROUP BY ALL
)
SELECT name, first_rank, last_alive, n_alive, any_value(kind) AS kind, any_value(ndim) AS ndim,
    count(*) FILTER (dead) AS n_dead, count(*) FILTER (step > coalesce(last_alive, -1)) AS n_steps,
    min(step) FILTER (step > coalesce(last_alive, -1)) AS since, max(step) AS last_step,
    arg_min(attempt, step) FILTER (step > coalesce(last_alive, -1)) AS attempt,
    bool_and(absent) FILTER (dead) AS absent,
    -- Zeros may then be gradients that are too small for their dtype.
    bool_or(compute_dtype = 'float16' OR faded) AS may_underflow
FROM grads JOIN lives USING (name, first_rank)
GROUP BY name, first_rank, last_alive, n_alive
ORDER BY since, -first_rank, arg_max(seq, step);

-- Parameters that have a gradient and stand still, from some step to the last.
WITH signs AS (
    SELECT step, name, first_rank, n_zero < numel AS moved FROM tensor_rows
    WHERE kind = 'update' AND numel > 0 AND n_zero IS NOT NULL
    UNION ALL
    SELECT step, name, first_rank,
        fingerprint != lead(fingerprint) OVER (PARTITION BY name, first_rank, attempt ORDER BY step)
    FROM tensor_rows WHERE kind = 'param'
), moves AS (
    -- A sharded optimizer's update may reach this rank's copy only when the weight is next used.
    SELECT step, name, first_rank, bool_or(moved) AS moved FROM signs GROUP BY ALL
), chances AS (
    SELECT attempt, step, name, first_rank, seq, dtype, lr, abs_max, moved,
        lr IS NULL AND eps IS NULL AS unheld,
        -- With only gradients to go by, a parameter that no optimizer holds cannot move.
        coalesce(moved, NOT (unheld AND bool_or(lr IS NOT NULL) OVER (PARTITION BY step))) AS moves
    FROM tensor_rows LEFT JOIN moves USING (step, name, first_rank)
    WHERE kind = 'grad' AND sound AND n_zero < numel
), tails AS (
    FROM chances
    QUALIFY step > coalesce(max(step) FILTER (moves AND (moved OR NOT $has_values))
        OVER (PARTITION BY name, first_rank), -1)
)
SELECT name, first_rank, min(step) AS step, arg_min(attempt, step) AS attempt, count(*) AS n_steps,
    bool_and(unheld) AS unheld, count(moved) > 0 AS seen, max(lr) AS lr, max(abs_max) AS abs_max,
    min(tails.step) = (SELECT min(step) FROM chances c WHERE c.name = tails.name) AS always
FROM tails WHERE NOT moves
GROUP BY name, first_rank
HAVING (always OR n_steps >= $steps) AND (
    bool_and(unheld)
    -- A warm-up starts at 0, and a decay ends there.
    OR max(lr) = 0 AND always AND n_steps >= 2 * $steps
    -- A gradient that is only noise, or a weight in 16 bits, can lose a small step to rounding.
    OR max(lr * least(abs_max, 1)) > 1e-6 AND any_value(dtype) NOT LIKE '%16'
)
ORDER BY min(step), NOT bool_and(unheld), first_rank, min(seq);

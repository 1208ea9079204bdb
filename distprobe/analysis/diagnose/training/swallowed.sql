-- The dtypes in which most weights that have a gradient are left as they were, at every rate.
WITH lost AS (
    SELECT attempt, step, name, first_rank, u.dtype, u.lr, u.numel - coalesce(g.n_zero, 0) AS n,
        greatest(0, u.n_zero - coalesce(g.n_zero, 0)) AS n_lost
    FROM (FROM tensor_rows WHERE kind = 'update') u
    LEFT JOIN (FROM tensor_rows WHERE kind = 'grad') g USING (attempt, step, name, first_rank)
    -- With no gradients captured, only rounding in 16 bits is a safe guess.
    WHERE u.sound AND u.lr > 0
        AND if(g.kind IS NULL, u.dtype LIKE '%16' AND u.n_zero < u.numel, g.n_zero < g.numel)
), steps AS (
    SELECT dtype, step, min(attempt) AS attempt, sum(n_lost) / sum(n) AS share, max(lr) AS lr,
        arg_max({name: name, first_rank: first_rank}, (n_lost * n_lost / n, name)) AS tensor,
        step <= median(step) OVER (PARTITION BY dtype) AS early
    FROM lost WHERE n > 0 GROUP BY dtype, step
), peaks AS (
    -- Judged near the top rate, since a warm-up or a decay makes any update small.
    FROM steps
    QUALIFY lr >= 0.5 * max(lr) OVER (PARTITION BY dtype)
        AND NOT (arg_max(lr, step) OVER (PARTITION BY dtype)
            > 1.5 * max(lr) FILTER (early) OVER (PARTITION BY dtype))
)
SELECT 'update' AS kind, dtype, min(step) AS step, arg_min(attempt, step) AS attempt,
    unnest(arg_min(tensor, step)), median(share) AS lost, max(lr) AS lr, count(*) AS n_steps
FROM peaks GROUP BY dtype HAVING lost > $share
ORDER BY lost DESC LIMIT 1;

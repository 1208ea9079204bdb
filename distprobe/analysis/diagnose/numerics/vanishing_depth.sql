-- Whether the weights' gradients fall steadily from the first that backward makes to the last.
WITH weights AS (
    SELECT attempt, step, name, first_rank, log_of(rms) AS level,
        row_number() OVER (PARTITION BY step, first_rank ORDER BY seq) AS depth,
        count(*) OVER (PARTITION BY step, first_rank) AS n
    FROM tensor_rows
    WHERE kind = 'grad' AND sound AND len(global_shape) > 1 AND log_of(rms) IS NOT NULL
), steps AS (
    SELECT step, first_rank, min(attempt) AS attempt, arg_max(name, depth) AS name,
        arg_min(name, depth) AS top_name, arg_min(level, depth) AS top,
        arg_max(level, depth) AS bottom,
        -- Two at each end, since any one weight may have a small gradient by design.
        min(level) FILTER (depth <= 2) - max(level) FILTER (depth >= n - 1)
                > -ln($ratio) * (max(n) - 3) / (max(n) - 1)
            AND top - bottom > -ln($ratio) AND corr(level, depth) < -0.8 AS dies, max(n) AS n
    FROM weights WHERE n >= 4 GROUP BY step, first_rank
)
SELECT 'grad' AS kind, *, exp(top) AS top_rms, exp(bottom) AS rms,
    count(*) OVER () AS n_steps
FROM (
    FROM steps
    WINDOW onward AS (PARTITION BY first_rank ORDER BY step DESC)
    QUALIFY dies AND avg(dies::INTEGER) OVER onward >= 0.5
        AND count(*) OVER onward >= least(3, count(*) OVER (PARTITION BY first_rank))
)
ORDER BY step, first_rank LIMIT 1;

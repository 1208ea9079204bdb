-- The usual size of each weight matrix's updates, in the later half of the captured steps.
WITH updates AS (
    SELECT attempt, step, name, first_rank, u.seq, u.lr, u.rms, u.rms / p.rms AS share,
        u.rms / g.rms AS gain
    FROM (FROM tensor_rows WHERE kind = 'update') u
    JOIN (FROM tensor_rows WHERE kind = 'param') p USING (attempt, step, name, first_rank)
    JOIN (FROM tensor_rows WHERE kind = 'grad') g USING (attempt, step, name, first_rank)
    WHERE u.sound AND u.lr > 0 AND len(u.global_shape) > 1 AND p.rms > 0 AND g.rms > 0
        AND isfinite(u.rms) AND u.dtype NOT LIKE '%16'
), halves AS (
    SELECT *, step >= median(step) OVER (PARTITION BY name, first_rank) AS late FROM updates
)
SELECT 'update' AS kind, name, first_rank, min(step) AS step, arg_min(attempt, step) AS attempt,
    min(seq) AS seq, max(lr) AS lr, max(rms) FILTER (late) AS size, max(share) FILTER (late) AS share,
    median(gain) FILTER (late) AS gain
FROM halves GROUP BY name, first_rank HAVING count(*) >= 5
ORDER BY size, first_rank, seq;

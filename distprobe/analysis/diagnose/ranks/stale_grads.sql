-- The gradients that this step's backward explains only with the last step's gradient added.
WITH fits AS (
    SELECT *, ee * pp - ep * ep AS det,
        (ap * ee - ae * ep) / det AS old, (ae * pp - ap * ep) / det AS new,
        sqrt(greatest(0, 1 - ae * ae / (aa * ee))) AS error_without,
        sqrt(greatest(0, 1 - (new * ae + old * ap) / aa)) AS error_with
    FROM gradient_sums WHERE numel >= 16 AND aa > 0 AND ee > 0 AND pp > 0
), judged AS (
    SELECT *, det > 1e-9 * ee * pp AND old > 0 AND new > 0 AND error_with < $tolerance
        AND error_without > 10 * error_with + if(coarse, 0.02, 0.001) AS fits
    FROM fits
), stale AS (
    -- If a reduction goes wrong, a few gradients of low rank may fit by chance, and the rest do not.
    FROM judged
    QUALIFY fits AND count(*) FILTER (fits) OVER (PARTITION BY step)
        >= count(*) FILTER (error_with >= $tolerance AND NOT faint) OVER (PARTITION BY step)
)
SELECT attempt, step, kind, name, first_rank, error_with, error_without,
    (SELECT count(DISTINCT step) FROM stale) AS n_steps
FROM stale
WHERE step = (SELECT min(step) FROM stale)
ORDER BY place(kind, first_rank, seq);

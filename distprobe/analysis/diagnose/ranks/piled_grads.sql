-- For runs that skip steps: gradients that added up at step 0 and hold far more ever after.
WITH steps AS (
    SELECT step, min(attempt) AS attempt, arg_min({kind: kind, name: name}, seq) AS tensor,
        median(sqrt(greatest(0, 1 - ae * ae / (aa * ee)))) AS error, median(sqrt(aa / ee)) AS ratio,
        count(pp) AS n_previous, bool_and(scale_known) AS scale_known
    FROM gradient_sums WHERE numel >= 16 AND NOT faint AND aa > 0 AND ee > 0
    GROUP BY step
), later AS (FROM steps WHERE step > 0)
SELECT attempt, step, unnest(tensor), ratio
FROM later
WHERE (SELECT error < $tolerance FROM steps WHERE step = 0)
    AND (
        SELECT bool_and(error > 5 * $tolerance AND ratio > 1 AND scale_known AND n_previous = 0)
        FROM later
    )
ORDER BY step LIMIT 1;

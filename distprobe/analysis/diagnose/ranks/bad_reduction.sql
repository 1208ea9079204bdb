-- The gradients that are not the sum of the ranks' own, at the first step that has any.
WITH judged AS (
    SELECT *,
        -- Clipping only ever shrinks.
        CASE WHEN exact THEN 1 WHEN scale_known THEN least(ae / ee, 1) ELSE ae / ee END AS c,
        sqrt(greatest(0, aa - 2 * c * ae + c * c * ee))
            / (abs(c) * greatest(size, sqrt(ee))) AS error
    FROM gradient_sums WHERE dp_size > 1 AND NOT faint AND ee > 0 AND (exact OR ae > 0)
), wrong AS (FROM judged WHERE error > $tolerance * if(coarse, 2, 1))
SELECT attempt, step, kind, name, first_rank, dp_size, error, exact, scale_known,
    (SELECT count(DISTINCT step) FROM wrong) AS n_steps
FROM wrong
WHERE step = (SELECT min(step) FROM wrong)
ORDER BY place(kind, first_rank, seq);

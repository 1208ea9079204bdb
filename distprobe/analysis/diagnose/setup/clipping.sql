-- For each step with finite gradients, their norm before clipping and as the optimizer got them.
WITH pairs AS (
    SELECT attempt, step, name, first_rank, g.loss_scale, g.l2 AS applied, u.l2 AS unclipped
    FROM (FROM tensor_rows WHERE kind = 'grad' AND sound AND l2 < 1e100) g
    JOIN (FROM tensor_rows WHERE kind = 'unclipped_grad' AND l2 < 1e100) u
        USING (attempt, step, name, first_rank)
)
SELECT attempt, step, 'grad' AS kind, arg_max(name, unclipped) AS name,
    arg_max(first_rank, unclipped) AS first_rank, min(loss_scale) AS loss_scale,
    sqrt(sum(applied * applied)) AS applied, sqrt(sum(unclipped * unclipped)) AS unclipped
FROM pairs GROUP BY attempt, step HAVING sum(applied) > 0 AND sum(unclipped) > 0
ORDER BY step LIMIT 50;

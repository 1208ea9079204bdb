-- Where NaN or Inf begins: each rank's first such row, in the first step that has one to explain.
-- $stuck is the step from which the loss scaler's overflows are no longer normal, or null.
WITH bad AS (
    SELECT step, kind, name, slot, first_rank, min(seq) AS seq, sum(n_nan) > 0 AS has_nan
    FROM rank_rows WHERE n_nan + n_inf > 0 AND phase(kind) IS NOT NULL GROUP BY ALL
), unscaled AS (
    -- A scaler skips a step whose gradients overflow, unless the update shows that it did not.
    SELECT bad.*, is_grad(kind) OR is_optimizer_output(kind) OR is_loss(kind, name)
        OR has_nan AND kind IN ('activation', 'param') AS harmful
    FROM bad JOIN captured_steps s USING (step)
    WHERE NOT (
        s.loss_scale IS NOT NULL AND NOT s.sound AND step < coalesce($stuck::BIGINT, step + 1)
        AND (is_grad(kind) OR kind = 'logged' AND NOT is_loss(kind, name))
        AND step NOT IN (SELECT step FROM bad WHERE is_optimizer_output(kind))
    )
), judged AS (
    SELECT *, bool_or(harmful) OVER (PARTITION BY step) AS step_harmed FROM unscaled
), history AS (
    SELECT kind, name, slot, first_rank, min(step) AS first_step
    FROM tensor_rows SEMI JOIN bad USING (kind, name, slot, first_rank) GROUP BY ALL
), masks AS (
    -- A mask, or a marker of missing data, is non-finite by habit and does no harm. In a run that
    -- fails at once, it is known by its name, or by a finite output that comes after it.
    SELECT kind, name, slot, first_rank
    FROM judged j JOIN history USING (kind, name, slot, first_rank)
    JOIN captured_steps s USING (step)
    LEFT JOIN (
        SELECT step, first_rank, max(seq) AS last_finite FROM tensor_rows
        WHERE kind = 'activation' AND n_nan + n_inf = 0 GROUP BY ALL
    ) USING (step, first_rank)
    WHERE NOT harmful
    GROUP BY ALL
    HAVING bool_or(NOT step_harmed AND step = first_step)
        OR count_if(NOT step_harmed AND has_gradients AND (kind = 'input' OR NOT has_nan)) > 1
        OR bool_or(NOT has_nan AND regexp_matches(name || slot, '(?i)mask'))
        OR bool_or(NOT has_nan AND step = first_step AND last_finite > seq)
), faults AS (
    SELECT *, kind IN ('activation', 'param') AND NOT s.has_gradients OR step_harmed AS serious
    FROM judged j JOIN captured_steps s USING (step)
    WHERE harmful
        OR (kind, name, slot, first_rank) NOT IN (SELECT (kind, name, slot, first_rank) FROM masks)
), origin AS (
    SELECT step, serious FROM faults ORDER BY NOT serious, step LIMIT 1
), spread AS (
    SELECT count(DISTINCT (kind, name, slot, first_rank)) AS n_tensors, max(step) AS last_step
    FROM faults WHERE step >= (SELECT step FROM origin)
)
SELECT r.attempt, step, rank, kind, name, slot, first_rank, call, r.seq, layout, numel,
    n_nan, n_inf, r.loss_scale, serious, n_tensors, last_step,
    is_grad(kind) AS is_grad, is_reduced_grad(kind) AS is_reduced_grad,
    -- A logged metric may be computed from anything, so it comes last.
    kind = 'logged' AND NOT is_loss(kind, name) AS is_metric
FROM rank_rows r
JOIN (FROM faults SEMI JOIN origin USING (step)) USING (step, kind, name, slot, first_rank), spread
WHERE n_nan + n_inf > 0
QUALIFY row_number() OVER (PARTITION BY rank ORDER BY is_metric, place(kind, first_rank, r.seq)) = 1
ORDER BY is_metric, place(kind, first_rank, r.seq), rank;

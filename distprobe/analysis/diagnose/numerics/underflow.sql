-- The steps in which many gradients, as float16 held them, were below its normal range.
WITH grads AS (
    SELECT attempt, step, kind, name, slot, first_rank, seq, numel, n_zero,
        coalesce(l.loss_scale, 1) AS scale, l.loss_scale, numel - n_zero AS n,
        -- The share of its non-zero values that lie under 2^-14 once they are scaled.
        CASE WHEN hist_exp IS NULL THEN (abs_mean * numel / n * scale < 2 ** -14)::DOUBLE
            ELSE coalesce(list_sum([
                c FOR c, i IN hist_count
                IF 2 ** (hist_exp[i] + 1) * coalesce(l.loss_scale, 1) <= 2 ** -14
            ]), 0) / n
        END AS subnormal,
        subnormal > $share * if(scale > 1, 1, 0.5) AS sunk
    FROM latest l JOIN captured_steps USING (attempt, step)
    WHERE is_grad(kind) AND 'float16' IN (dtype, compute_dtype) AND sound
        AND n_zero IS NOT NULL AND numel > 0 AND coalesce(l.loss_scale, 1) > 0
), steps AS (
    SELECT step, kind, min(attempt) AS attempt, min(loss_scale) AS loss_scale,
        count(*) FILTER (n > 0) AS n_tensors,
        count(*) FILTER (n > 0 AND sunk) AS n_low,
        arg_max(
            {name: name, slot: slot, first_rank: first_rank, subnormal: if(n > 0, subnormal, 1),
                zeros: n_zero / numel},
            (n > 0, sunk, -seq)
        ) AS tensor,
        n_low >= $tensors * n_tensors AS low
    FROM grads GROUP BY step, kind
), judged AS (
    SELECT *, count(*) FILTER (low) OVER (PARTITION BY kind) AS n_steps,
        count(*) OVER (PARTITION BY kind) AS n_captured
    FROM steps
)
SELECT attempt, step, kind, loss_scale, n_tensors, n_low, n_steps, unnest(tensor),
    (SELECT max(loss_scale) FROM captured_steps c WHERE c.step <= judged.step) AS top_scale
FROM judged WHERE low AND n_steps >= least(3, n_captured)
ORDER BY step, phase(kind), kind LIMIT 1;

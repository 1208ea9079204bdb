-- Weights whose gradient, or the root of Adam's second moment, stays at the optimizer's epsilon.
WITH sizes AS (
    SELECT attempt, step, kind, name, slot, first_rank, seq, eps,
        -- Over the elements that are in use. Adam's usual beta2 stands in for the unknown one.
        if(kind = 'grad', l2 / sqrt(numel - n_zero),
            sqrt(abs_mean * numel / (numel - n_zero) / (1 - 0.999 ** (step + 1)))) AS size,
        size < $eps * eps AS low
    FROM tensor_rows
    -- A bias before a softmax or a normalisation has only noise for a gradient.
    WHERE kind = $kind AND slot IN ('', 'exp_avg_sq') AND sound AND eps > 0 AND n_zero < numel
        AND len(global_shape) > 1 AND step >= 0
), tails AS (
    SELECT *, count(*) OVER onward AS n_steps
    FROM sizes
    WINDOW onward AS (PARTITION BY name, first_rank ORDER BY step DESC)
    QUALIFY low AND avg(low::INTEGER) OVER onward >= 0.8 AND n_steps >= 3
)
SELECT *, (SELECT count(DISTINCT (name, first_rank)) FROM sizes) AS n_weights
FROM tails
QUALIFY row_number() OVER (PARTITION BY name, first_rank ORDER BY step) = 1
ORDER BY step, size;

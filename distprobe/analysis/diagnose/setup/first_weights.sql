-- The parameters at the run's first step whose values no initialisation or checkpoint would give.
SELECT attempt, step, kind, name, first_rank, module_type, abs_max, numel, n_zero,
    CASE WHEN abs_max > 1e10 THEN 'huge' WHEN abs_max < 1e-30 AND abs_max > 0 THEN 'tiny' END AS odd,
    count(*) FILTER (n_zero = numel) OVER () / count(*) OVER () AS zero_share
FROM tensor_rows
WHERE kind = 'param' AND is_float(dtype) AND slot = '' AND numel > 1
    AND (len(global_shape) > 1 OR name LIKE '%weight' OR abs_max > 0)
    AND step = (SELECT min(step) FROM tensor_rows WHERE kind = 'param') AND step = $first_step
QUALIFY odd IS NOT NULL OR n_zero = numel
ORDER BY odd IS NULL, first_rank, seq;

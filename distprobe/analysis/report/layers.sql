-- A cell for each tensor and column. It keeps the extremes of its steps, and when they came.
SELECT id, layer_column AS "column",
    max(s.rms) AS rms, min(s.rms) AS rms_low, max(s.abs_max) AS abs_max, max(l2) AS l2,
    max(abs_mean) AS abs_mean, max(std) AS std, arg_max(mean, abs(mean)) AS mean,
    min(min) AS min, max(max) AS max,
    max(n_zero / nullif(numel, 0)) AS zeros, max(n_neg / nullif(numel, 0)) AS negatives,
    max((n_nan + n_inf) / nullif(numel, 0)) AS non_finite,
    arg_max(step, s.rms) AS rms_step, arg_min(step, s.rms) AS rms_low_step,
    arg_max(step, s.abs_max) AS abs_max_step,
    max(rank_rms_max) AS rank_rms_max, arg_max(step, rank_rms_max) AS rank_rms_max_step,
    min(rank_rms_min) AS rank_rms_min, arg_min(step, rank_rms_min) AS rank_rms_min_step,
    coalesce(min(step) FILTER (n_nan + n_inf > 0), min(step) FILTER (NOT replicas_agree)) AS bad_step,
    -- The bits are named in web/data.js.
    bit_or(1 | if(n_nan > 0, 2, 0) | if(n_inf > 0, 4, 0) | if(NOT replicas_agree, 8, 0)
        | if(NOT complete, 16, 0) | if(numel IS NULL AND complete, 32, 0)
        | if(s.layout = 'partial', 64, 0)) AS flags
FROM report_rows s
JOIN report_tensors USING (kind, name, slot, first_rank) JOIN report_columns USING (kind, step)
GROUP BY id, layer_column

-- Each tensor's histogram at evenly spaced steps, at its peak and around its first NaN or Inf.
WITH wanted AS (
    SELECT kind, name, slot, first_rank, id, step
    FROM report_tensors JOIN report_columns USING (kind) WHERE sampled
    UNION
    SELECT kind, name, slot, first_rank, id,
        unnest([peak_step, last_sound_step, least(nan_step, inf_step)])
    FROM report_tensors
    UNION
    -- The steps that findings name.
    SELECT kind, name, slot, first_rank, id, step FROM report_tensors JOIN (
        SELECT unnest($kinds::VARCHAR[]) AS kind, unnest($names::VARCHAR[]) AS name,
            unnest($steps::BIGINT[]) AS step
    ) USING (kind, name)
)
SELECT id, step, numel, n_zero, n_nan, n_inf, abs_max, loss_scale, len(hist_exp) AS length,
    hist_exp, hist_count
FROM latest JOIN wanted USING (kind, name, slot, first_rank, step)
WHERE hist_exp IS NOT NULL
ORDER BY id, step

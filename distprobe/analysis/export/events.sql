-- What TensorBoard gets of the steps from $first to $last: a row for each tensor and step.
SELECT step, kind, name,
    name || if(slot = '', '', ' [' || slot || ']') || if(first_rank > 0, ' @' || first_rank, '')
        || if(complete, '', ' (incomplete)') AS label,
    -- The statistics cover finite values only, and a curve must not hide the others.
    CASE WHEN n_nan > 0 THEN 'nan' WHEN n_inf > 0 THEN 'inf' END::DOUBLE AS broken,
    coalesce(broken, mean) AS mean, coalesce(broken, rms) AS rms, coalesce(broken, l2) AS l2,
    coalesce(broken, abs_max) AS abs_max, nullif(n_nan + n_inf, 0) AS non_finite,
    global_shape, hist_exp, hist_count
FROM latest SEMI JOIN drawn USING (kind, step)
WHERE step BETWEEN $first AND $last AND n_nan IS NOT NULL
ORDER BY step, first_rank, seq, kind, name, slot

-- One run's rows of the summary for the steps $first to $last, with what measure.sql needs.
SELECT step, kind, name, slot, first_rank, seq, layout, global_shape, complete, loss_scale, lr,
    numel, n_nan, n_inf, min, max, mean, abs_mean, std, rms, l2, fingerprint, n_calls, module_type,
    -- The same value for a module and its counterparts in the other blocks.
    if(kind = 'activation',
        hash(regexp_replace(name, '[0-9]+', '', 'g'), slot, module_type, global_shape), 0) AS role,
    hash(layout, n_ranks, dtype, compute_dtype) AS setup,
    sketch::DOUBLE[] AS sketch,
    list_dot_product(sketch::DOUBLE[], sketch::DOUBLE[]) AS sketch_squares,
    kind NOT IN ('grad', 'unclipped_grad', 'param', 'saved_param', 'update', 'optimizer_state')
        AND (kind != 'buffer' OR layout = 'local') AS per_batch,
    if(layout = 'local', n_ranks, 1) AS pooled_ranks,
    coalesce(dp_size, pooled_ranks) AS dp_size,
    -- One of several data-parallel ranks was captured: it must be the same one in both runs.
    if(layout = 'local' AND n_ranks = 1 AND dp_size > 1, coalesce(worst_rank - first_rank, 0), 0)
        AS lone_rank,
    replicas_agree IS FALSE AS odd,
    CASE WHEN odd THEN hash(odd_ranks, rank_rms_min, rank_rms_max) END AS copies,
    regexp_matches(dtype, '^(u?int|bool)') IS TRUE AS whole_numbers,
    CASE
        WHEN starts_with(compute_dtype, 'float8') THEN 2 ** -4
        WHEN compute_dtype = 'bfloat16' THEN 2 ** -8
        WHEN compute_dtype = 'float16' THEN 2 ** -11
        -- float64 too: sketches are float32.
        ELSE 2 ** -24
    END AS roundoff
FROM summary
WHERE step BETWEEN $first AND $last
    AND (attempt, step) IN (SELECT (unnest($attempts), unnest($steps)))

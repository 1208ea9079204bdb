-- The logged values at the steps in `drawn` and, with $layers, a number for each layer.
WITH chosen AS (
    SELECT *, if(first_rank > 0, ' @' || first_rank, '') AS stage,
        -- A layer is a numbered block, or else the module that holds the tensor.
        coalesce(nullif(regexp_extract(name, '^((?:.*?\.)??\d+)(\.|$)', 1), ''),
            if(kind = 'activation', name, regexp_replace(name, '\.[^.]*$', ''))) AS layer
    FROM latest SEMI JOIN drawn USING (kind, step)
    WHERE n_nan IS NOT NULL AND (kind = 'logged' OR $layers AND kind IN (
        'grad', 'unclipped_grad', 'param', 'update', 'activation'
    ))
), curves AS (
    SELECT step, 'logged/' || name || if(slot = '', '', ' [' || slot || ']') || stage AS tag,
        complete, n_nan, n_inf, mean AS value
    FROM chosen WHERE kind = 'logged'
    UNION ALL
    SELECT step, 'activation_rms/' || name || if(slot = '', '', ' [' || slot || ']') || stage,
        complete, n_nan, n_inf, rms
    FROM chosen WHERE kind = 'activation' AND name = layer AND dtype LIKE '%float%'
    UNION ALL
    SELECT step, kind || '_norm/' || layer || stage
            || if(bool_or(layout = 'local' AND n_ranks > 1), ' (pooled over ranks)', ''),
        bool_and(complete), sum(n_nan), sum(n_inf), sqrt(sum(l2 * l2))
    FROM chosen WHERE kind NOT IN ('logged', 'activation')
    GROUP BY step, kind, layer, stage
)
-- The statistics cover finite values only, and a curve must not hide the others.
SELECT step, tag || if(complete, '', ' (incomplete)') AS tag,
    CASE WHEN n_nan > 0 THEN 'nan' WHEN n_inf > 0 THEN 'inf' ELSE value END::DOUBLE AS value
FROM curves WHERE value IS NOT NULL OR n_nan + n_inf > 0
ORDER BY step, tag

-- The L2 norm of all captured gradients together, at each step, before and after clipping.
--
-- `caveat` says why a step's value is not the norm that the job itself would have computed.
WITH pulses AS (
    -- The pulse has every rank's share, even where only some ranks wrote their tensors' rows.
    SELECT step, name AS kind, n_nan, n_inf, complete AND slot != 'partial' AS complete,
        if(slot = 'unplaced', 'local', 'global') AS layout, n_ranks, l2
    FROM latest WHERE latest.kind = 'pulse' AND name IN ('grad', 'unclipped_grad')
), tensors AS (
    SELECT step, kind, n_nan, n_inf, complete, layout, n_ranks,
        -- The terms of a partial gradient have no joint norm, but their sketches add up.
        coalesce(l2, sqrt(list_sum([x::DOUBLE * x FOR x IN sketch]))) AS l2
    FROM (
        SELECT * REPLACE (CASE WHEN layout = 'partial' THEN sketch END AS sketch)
        FROM latest WHERE kind IN ('grad', 'unclipped_grad') AND (numel >= 0 OR NOT complete)
    )
), norms AS (
    FROM pulses UNION ALL FROM tensors ANTI JOIN pulses USING (step, kind)
)
SELECT step, kind,
    CASE WHEN sum(n_nan) > 0 THEN 'nan' WHEN sum(n_inf) > 0 THEN 'inf'
        ELSE sqrt(sum(l2 * l2)) END::DOUBLE AS norm,
    CASE WHEN bool_or(NOT complete OR layout = 'partial' AND l2 IS NULL) THEN 'incomplete'
        WHEN bool_or(layout = 'local' AND n_ranks > 1) THEN 'pooled over ranks'
        WHEN bool_or(layout = 'partial') THEN 'estimated'
        ELSE '' END AS caveat
FROM norms GROUP BY step, kind ORDER BY step, kind

-- Outputs that come close to the largest value of the dtype that they are computed in.
WITH outputs AS (
    SELECT attempt, step, kind, name, slot, first_rank, seq, layout,
        if('float16' IN (dtype, compute_dtype), 'float16', dtype) AS format,
        if(format = 'float16', 65504, 3.38e38) AS largest,
        -- A mask fills with the dtype's lowest value, or with some other that never changes.
        min <= -0.99 * largest OR regexp_matches(name || slot, '(?i)mask')
            OR count(*) OVER (PARTITION BY name, slot, first_rank, min) > 2 AND min % 1000 = 0
            AS masked,
        if(masked, max, abs_max) AS top
    FROM tensor_rows
    WHERE kind = 'activation' AND dtype IN ('float16', 'bfloat16', 'float32')
), near AS (FROM outputs WHERE top > $share * largest)
SELECT attempt, step, kind, name, slot, first_rank, format, largest, top,
    (SELECT count(DISTINCT step) FROM near) AS n_steps, (SELECT max(top) FROM near) AS peak,
    (
        SELECT list(rank) FROM rank_rows r
        WHERE (r.step, r.kind, r.name, r.slot, r.first_rank)
            = (near.step, near.kind, near.name, near.slot, near.first_rank)
            AND r.kind = 'activation' AND r.abs_max > $share * largest
    ) AS ranks
FROM (FROM near ORDER BY step, first_rank, seq LIMIT 1) near;

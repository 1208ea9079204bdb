-- The logged values that are losses, or failing those, whatever was logged.
WITH logged AS (
    SELECT name AS curve, step, '' AS caveat,
        CASE WHEN sum(n_nan) > 0 THEN 'nan' WHEN sum(n_inf) > 0 THEN 'inf' ELSE avg(mean) END::DOUBLE AS value
    FROM report_rows WHERE kind = 'logged' GROUP BY name, step
), curves AS (
    SELECT DISTINCT curve FROM logged
    QUALIFY curve ILIKE '%loss%' OR NOT bool_or(curve ILIKE '%loss%') OVER ()
    ORDER BY curve != 'loss', curve LIMIT 4
)
FROM logged SEMI JOIN curves USING (curve)

-- Thins the view `report_points`. Each of up to $stretches stretches of a curve keeps its ends, its
-- lowest and highest points, and its first that is not finite. A new burst begins wherever more
-- steps than usual have no point.
WITH gaps AS (
    SELECT *, step - lag(step) OVER (PARTITION BY curve ORDER BY step) AS gap
    FROM report_points WHERE value IS NOT NULL
), points AS (
    SELECT *, ntile($stretches) OVER own AS stretch, count(*) FILTER (gap > usual) OVER own AS burst
    FROM gaps JOIN (SELECT curve, median(gap) AS usual FROM gaps GROUP BY curve) USING (curve)
    WINDOW own AS (PARTITION BY curve ORDER BY step)
), kept AS (
    SELECT curve, unnest([
        arg_min(step, value) FILTER (isfinite(value)), arg_max(step, value) FILTER (isfinite(value)),
        min(step) FILTER (NOT isfinite(value)), min(step), max(step)
    ]) AS step
    FROM points GROUP BY curve, stretch
)
SELECT curve, list(step ORDER BY step) AS steps, list(value ORDER BY step) AS values,
    list(burst ORDER BY step) AS bursts, max(caveat) AS caveat
FROM points SEMI JOIN kept USING (curve, step)
GROUP BY curve ORDER BY curve != 'loss', curve

-- Makes `drawn`: for each kind of row, the steps that a chart of about $most points gets.
-- The steps are cut into that many bins. A bin gives its first step, its first with a NaN or Inf,
-- and its largest if that stands out, so that thinning hides no spike. The last step is kept too.
CREATE OR REPLACE TEMP TABLE drawn AS
WITH sizes AS (
    -- In logarithms, so that each tensor and each logged value has the same say.
    SELECT kind, step, sum(n_nan + n_inf) > 0 AS broken,
        ntile($most) OVER (PARTITION BY kind ORDER BY step) AS bin,
        avg(CASE WHEN l2 > 0 AND isfinite(l2) THEN ln(l2) END) AS level,
        ln(max(l2) + 1e-300) AS top
    FROM latest WHERE kind != 'saved_param' GROUP BY kind, step
), bins AS (
    SELECT kind, [
        min(step), min(step) FILTER (broken),
        CASE WHEN max(level) > median(level) + ln(2) THEN arg_max(step, level) END,
        CASE WHEN max(top) > median(top) + ln(2) THEN arg_max(step, top) END,
        max(max(step)) OVER (PARTITION BY kind)
    ] AS steps
    FROM sizes GROUP BY kind, bin
)
SELECT DISTINCT kind, step FROM (SELECT kind, unnest(steps) AS step FROM bins) WHERE step IS NOT NULL

-- Each kind's steps, shared out in order among the columns of a picture.
CREATE OR REPLACE TEMP TABLE report_columns AS
WITH steps AS (
    SELECT kind, step, row_number() OVER (PARTITION BY kind ORDER BY step) - 1 AS i,
        count(*) OVER (PARTITION BY kind) AS n
    FROM (SELECT DISTINCT kind, step FROM latest WHERE kind != 'saved_param')
)
SELECT kind, step, i * least(n, $layers) // n AS layer_column, i * least(n, $ranks) // n AS rank_column,
    -- Evenly spaced steps, the first and the last among them.
    i = 0 OR i * ($histograms - 1) // (n - 1) != (i - 1) * ($histograms - 1) // (n - 1) AS sampled
FROM steps

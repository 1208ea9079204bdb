-- Each kind's steps, shared out evenly and in order among the columns of a picture.
CREATE OR REPLACE TEMP TABLE report_columns AS
WITH steps AS (
    SELECT kind, step, row_number() OVER (PARTITION BY kind ORDER BY step) - 1 AS i,
        count(*) OVER (PARTITION BY kind) AS n
    FROM (SELECT DISTINCT kind, step FROM report_rows WHERE kind != 'saved_param')
)
SELECT kind, step, i // ceil(n / $layers)::BIGINT AS layer_column,
    i // ceil(n / $ranks)::BIGINT AS rank_column,
    -- Evenly spaced steps, the first and the last among them.
    i = n - 1 OR i % ceil(n / ($histograms - 1))::BIGINT = 0 AS sampled
FROM steps

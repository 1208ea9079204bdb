-- A cell for each rank and column: the mean seconds of each phase over the column's timed steps.
WITH timed AS (FROM report_shards WHERE kind = 'timing' AND step_seconds IS NOT NULL),
steps AS (
    SELECT step, (row_number() OVER (ORDER BY step) - 1) // ceil(count(*) OVER () / $columns)::BIGINT
        AS "column"
    FROM (SELECT DISTINCT step FROM timed)
), columns AS (
    SELECT *, min(step) OVER own AS first, max(step) OVER own AS last
    FROM steps WINDOW own AS (PARTITION BY "column")
)
-- Where a step's waits were not timed its phases include them, so only its whole length counts.
SELECT rank, "column", first, last, count(wait_seconds) AS n, avg(step_seconds) AS step,
    avg(COLUMNS('^(data|forward|backward|optimizer|evaluation|wait)_seconds$'))
        FILTER (wait_seconds IS NOT NULL) AS '\1'
FROM timed JOIN columns USING (step)
GROUP BY rank, "column", first, last ORDER BY "column", rank

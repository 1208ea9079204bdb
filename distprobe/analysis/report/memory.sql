-- Megabytes by step: of the three ranks that gain most, and of the median rank if there are more.
WITH readings AS (
    SELECT rank, step, {memory}_bytes / 1e6 AS value FROM report_shards
    WHERE kind = 'timing' AND value IS NOT NULL
), ranks AS (
    SELECT rank, row_number() OVER (ORDER BY arg_max(value, step) - arg_min(value, step) DESC, rank) AS place
    FROM readings GROUP BY rank
)
SELECT 'rank ' || rank AS curve, step, value, '' AS caveat
FROM readings JOIN ranks USING (rank) WHERE place <= 3
UNION ALL
SELECT 'the median rank', step, median(value), '' FROM readings
WHERE (SELECT count(*) FROM ranks) > 3 GROUP BY step

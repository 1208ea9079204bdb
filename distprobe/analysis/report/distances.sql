-- A cell for each pair of tensors and column, from a comparison's `tensors` and its `pairs`.
WITH steps AS (
    SELECT kind, step, (row_number() OVER (PARTITION BY kind ORDER BY step) - 1)
        // ceil(count(*) OVER (PARTITION BY kind) / $columns)::BIGINT AS "column"
    FROM (SELECT DISTINCT kind, step FROM tensors)
), columns AS (
    SELECT *, min(step) OVER own AS first, max(step) OVER own AS last
    FROM steps WINDOW own AS (PARTITION BY kind, "column")
)
SELECT kind, id, "column", first, last, max(distance) AS distance, arg_max(step, distance) AS step,
    max(list_position($statuses, status::VARCHAR)) - 1 AS status,
    arg_max(tolerance, distance) AS tolerance,
    -- The other run's history, under the names that layers.sql gives this run's.
    max(rms_b) AS rms, arg_max(step, rms_b) AS rms_step, arg_max(mean_b, abs(mean_b)) AS mean,
    min(rms_b) AS rms_low, arg_min(step, rms_b) AS rms_low_step
FROM tensors JOIN pairs USING (kind, name, slot) JOIN columns USING (kind, step)
GROUP BY kind, id, "column", first, last

-- For each kind and step of a comparison, the distances of the tensors that count.
WITH steps AS (
    SELECT kind, step, max(distance) AS furthest, median(distance) AS median,
        median(tolerance) AS tolerance
    FROM tensors WHERE status IN ('identical', 'close', 'diverged') GROUP BY kind, step
)
SELECT kind || ' ' || line AS curve, step, value, '' AS caveat
FROM steps UNPIVOT (value FOR line IN (furthest, median, tolerance))

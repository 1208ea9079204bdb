-- For each kind and step of a comparison, the distances of the tensors that count.
-- Each tensor has a tolerance of its own, so one tensor of each kind, in `followed`, is drawn with its.
WITH steps AS (
    SELECT kind, step, max(distance) AS furthest, median(distance) AS median,
        max(distance) FILTER (is_followed) AS followed, max(tolerance) FILTER (is_followed) AS tolerance
    FROM tensors LEFT JOIN (SELECT *, true AS is_followed FROM followed) USING (kind, name, slot)
    WHERE status IN ('identical', 'close', 'diverged') GROUP BY kind, step
)
SELECT kind || ' ' || line AS curve, step, value, '' AS caveat
FROM steps UNPIVOT (value FOR line IN (furthest, median, followed, tolerance))

-- A cell for each kind and column: at which of the column's steps it has rows, and from how many ranks.
WITH stages AS (
    SELECT kind, step, max(n_ranks) AS n_ranks FROM report_rows WHERE kind != 'saved_param'
    GROUP BY kind, step, first_rank
), kinds AS (
    SELECT kind, step, sum(n_ranks)::BIGINT AS n_ranks FROM stages GROUP BY kind, step
), steps AS (
    SELECT step, (row_number() OVER (ORDER BY step) - 1) // ceil(count(*) OVER () / $columns)::BIGINT
        AS "column"
    FROM (SELECT DISTINCT step FROM kinds)
), columns AS (
    SELECT *, min(step) OVER own AS first, max(step) OVER own AS last
    FROM steps WINDOW own AS (PARTITION BY "column")
)
SELECT kind, "column", first, last, count(*) AS n_steps, min(step) AS first_kept, max(step) AS last_kept,
    min(n_ranks) AS fewest, max(n_ranks) AS most
FROM kinds JOIN columns USING (step)
GROUP BY kind, "column", first, last
